/* An MPI program that outlives its ranks and nodes. It needs Open MPI 5.
 *
 * The ranks share the work of ROUNDS rounds. If one of them is lost, the others shrink their communicator, and do
 * the round again.
 */
#include <mpi.h>

#include <mpi-ext.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define ITEMS 1000

/* Adds up the numbers below ITEMS. Returns whether every rank that is left has got the sum. */
static int try_round(MPI_Comm comm, long *sum)
{
    int rank, size;
    long own = 0;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    for (long item = rank; item < ITEMS; item += size)
        own += item;
    usleep(100 * 1000); /* Stands for real work. */

    int is_done = MPI_Allreduce(&own, sum, 1, MPI_LONG, MPI_SUM, comm) == MPI_SUCCESS;
    /* Other ranks may still wait in the call, or have finished it. Free the first, and agree with the second. */
    if (!is_done)
        MPIX_Comm_revoke(comm);
    return MPIX_Comm_agree(comm, &is_done) == MPI_SUCCESS && is_done;
}

int main(int argc, char **argv)
{
    int rank, size, rounds = argc > 1 ? atoi(argv[1]) : 300;
    long sum = 0, total = 0;
    MPI_Comm comm, smaller;
    /* Open MPI may write to the socket of a rank that has just died. */
    signal(SIGPIPE, SIG_IGN);
    MPI_Init(&argc, &argv);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm, &rank);
    printf("rank %d is process %d\n", rank, getpid());
    fflush(stdout);

    for (int round = 0; round < rounds; round++) {
        while (!try_round(comm, &sum)) {
            MPIX_Comm_shrink(comm, &smaller);
            MPI_Comm_free(&comm);
            comm = smaller;
        }
        total += sum;
    }

    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    if (rank == 0)
        printf("total %ld, with %d ranks left\n", total, size);
    return MPI_Finalize();
}
