/* An MPI program that starts or meets other jobs, or asks about its own place. Only rank 0 of the first job prints.
 *
 *   dynamic spawn COUNT...  spawns itself as one program for each COUNT, merges with the children, and describes all
 *   dynamic again COUNT     spawns COUNT ranks three times, one job after the other
 *   dynamic each            every rank spawns one child of its own at the same time
 *   dynamic failing         spawns a child that exits with 9 after it has disconnected
 *   dynamic plain           spawns a program that does not use MPI
 *   dynamic serve NAME      publishes NAME, accepts one connection, and describes both jobs
 *   dynamic connect NAME    waits until NAME is published, and connects to it
 *   dynamic session         describes the even ranks, in a communicator that is made without MPI_Init
 *   dynamic describe        describes the job
 *
 * A description is "size=N apps=A,A,... nodes=X,X,...", with each rank's MPI_APPNUM and BANYAN_NODE.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NAME_BYTES 32

static int rank_in(MPI_Comm comm)
{
    int rank;
    MPI_Comm_rank(comm, &rank);
    return rank;
}

/* Rank 0 prints LABEL and the TEXT of every rank. */
static void print_all(MPI_Comm comm, const char *label, const char *text, const char *end)
{
    int size;
    MPI_Comm_size(comm, &size);
    char own[NAME_BYTES], all[size][NAME_BYTES];
    snprintf(own, sizeof own, "%s", text);
    MPI_Gather(own, NAME_BYTES, MPI_CHAR, all, NAME_BYTES, MPI_CHAR, 0, comm);
    for (int rank = 0; rank < size && rank_in(comm) == 0; rank++)
        printf("%s%s%s", rank == 0 ? label : ",", all[rank], rank + 1 == size ? end : "");
    fflush(stdout);
}

static void describe(MPI_Comm comm, int has_world)
{
    int size, *app, has_app = 0;
    char text[NAME_BYTES];
    MPI_Comm_size(comm, &size);
    if (has_world)
        MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &app, &has_app);
    snprintf(text, sizeof text, "%d", has_app ? *app : 0);
    if (rank_in(comm) == 0)
        printf("size=%d", size);
    print_all(comm, " apps=", text, "");
    print_all(comm, " nodes=", getenv("BANYAN_NODE"), "\n");
}

static void describe_both(MPI_Comm other, int is_second)
{
    MPI_Comm both;
    MPI_Intercomm_merge(other, is_second, &both);
    describe(both, 1);
    MPI_Comm_free(&both);
    MPI_Comm_disconnect(&other);
}

static void spawn(MPI_Comm parents, char *program, char *mode, int count, char **sizes)
{
    char *programs[count], *words[] = {mode, NULL}, **arguments[count];
    int ranks[count];
    MPI_Info infos[count];
    MPI_Comm children;
    for (int index = 0; index < count; index++) {
        programs[index] = program;
        arguments[index] = words;
        ranks[index] = atoi(sizes[index]);
        infos[index] = MPI_INFO_NULL;
    }
    MPI_Comm_set_errhandler(parents, MPI_ERRORS_RETURN);
    if (MPI_Comm_spawn_multiple(count, programs, arguments, ranks, infos, 0, parents, &children, MPI_ERRCODES_IGNORE)) {
        if (rank_in(parents) == 0)
            puts("refused");
        return;
    }
    describe_both(children, 0);
}

static void meet(const char *name, int is_server)
{
    char port[MPI_MAX_PORT_NAME] = "";
    int is_first = rank_in(MPI_COMM_WORLD) == 0;
    MPI_Comm other = MPI_COMM_NULL;
    if (is_server && is_first) {
        MPI_Open_port(MPI_INFO_NULL, port);
        MPI_Publish_name(name, MPI_INFO_NULL, port);
    } else if (is_first) {
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
        while (MPI_Lookup_name(name, MPI_INFO_NULL, port) != MPI_SUCCESS)
            usleep(50 * 1000);
    }
    if ((is_server ? MPI_Comm_accept : MPI_Comm_connect)(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &other))
        MPI_Abort(MPI_COMM_WORLD, 3);
    describe_both(other, !is_server);
    if (is_server && is_first)
        MPI_Unpublish_name(name, MPI_INFO_NULL, port);
}

static int session(void)
{
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    MPI_Session session;
    MPI_Group all, even;
    MPI_Comm comm;
    int size, rank;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
    MPI_Group_size(all, &size);
    MPI_Group_rank(all, &rank);
    MPI_Group_range_incl(all, 1, (int[][3]){{0, size - 1, 2}}, &even);
    if (rank % 2 == 0) {
        MPI_Comm_create_from_group(even, "even", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
        describe(comm, 0);
        MPI_Comm_free(&comm);
    }
    MPI_Comm_create_from_group(all, "all", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Barrier(comm);
    MPI_Comm_free(&comm);
    MPI_Group_free(&even);
    MPI_Group_free(&all);
    return MPI_Session_finalize(&session);
#else
    return 2;
#endif
}

int main(int argc, char **argv)
{
    char *mode = argv[1], *one[] = {"1"};
    MPI_Comm parent;
    if (strcmp(mode, "session") == 0)
        return session();
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&parent);
    int is_child = parent != MPI_COMM_NULL;
    if (is_child)
        describe_both(parent, 1);
    else if (strcmp(mode, "spawn") == 0)
        spawn(MPI_COMM_WORLD, argv[0], mode, argc - 2, argv + 2);
    else if (strcmp(mode, "again") == 0)
        for (int round = 0; round < 3; round++)
            spawn(MPI_COMM_WORLD, argv[0], mode, 1, argv + 2);
    else if (strcmp(mode, "each") == 0 || strcmp(mode, "failing") == 0)
        spawn(MPI_COMM_SELF, argv[0], mode, 1, one);
    else if (strcmp(mode, "plain") == 0)
        spawn(MPI_COMM_SELF, "/bin/true", mode, 1, one);
    else if (strcmp(mode, "serve") == 0 || strcmp(mode, "connect") == 0)
        meet(argv[2], mode[0] == 's');
    else
        describe(MPI_COMM_WORLD, 1);
    MPI_Finalize();
    /* So that the children of `each` run at the same time, and a failing child outlasts its parent. */
    if (is_child && (strcmp(mode, "each") == 0 || strcmp(mode, "failing") == 0))
        sleep(1);
    return is_child && strcmp(mode, "failing") == 0 ? 9 : 0;
}
