/* An MPI program that reports what it was told of its job.
 *
 *   world              rank 0 prints "size=N sum=S leaders=L,L,..."
 *   world gate FILE    the same, once FILE exists
 *   world abort CODE   the last rank calls MPI_Abort while the others wait for it
 *   world exit CODE    ... or exits without MPI_Finalize
 *   world crash        ... or is killed
 *
 * S is the sum of all ranks. Each rank has one L: the lowest rank on its node.
 */
#include <mpi.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "gate.h"

static void misbehave(const char *how, int code)
{
    if (strcmp(how, "abort") == 0) {
        MPI_Abort(MPI_COMM_WORLD, code);
        pause(); /* In some libraries the call returns. */
    }
    if (strcmp(how, "exit") == 0)
        _exit(code);
    if (strcmp(how, "crash") == 0)
        raise(SIGKILL);
}

static int leader_of(int rank)
{
    MPI_Comm neighbours;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &neighbours);
    MPI_Bcast(&rank, 1, MPI_INT, 0, neighbours);
    MPI_Comm_free(&neighbours);
    return rank;
}

int main(int argc, char **argv)
{
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc > 1)
        MPI_Barrier(MPI_COMM_WORLD); /* Nobody goes while others are still in MPI_Init. */
    if (argc > 2 && strcmp(argv[1], "gate") == 0)
        await_file(argv[2]);
    else if (argc > 1 && rank == size - 1)
        misbehave(argv[1], argc > 2 ? atoi(argv[2]) : 0);
    else if (argc > 1)
        pause(); /* Not in MPI, which might notice the loss before the launcher does. */

    int leader = leader_of(rank), leaders[size];
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Gather(&leader, 1, MPI_INT, leaders, 1, MPI_INT, 0, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("size=%d sum=%d leaders=", size, sum);
        for (int other = 0; other < size; other++)
            printf("%d%c", leaders[other], other + 1 < size ? ',' : '\n');
        fflush(stdout);
    }
    return MPI_Finalize();
}
