/* A client of Slurm's libpmi2. Each rank prints one line:
 *
 *   RANK/SIZE ring=LEFT,RIGHT leader=L fences=F
 *
 * L is the lowest rank on its node, which it learns from a node attribute, and F counts the fences
 * after which it saw every rank's new key. With "abort", the last rank aborts instead.
 */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FENCES 3
#define MUST(call)                                                                                 \
    do {                                                                                           \
        if ((call) != PMI2_SUCCESS) {                                                              \
            fprintf(stderr, "failed: %s\n", #call);                                                \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

static char key[PMI2_MAX_KEYLEN], value[PMI2_MAX_VALLEN];

/* The value has the characters that frame the protocol. */
static void name_entry(int round, int rank)
{
    snprintf(key, sizeof key, "key-%d-%d", round, rank);
    snprintf(value, sizeof value, "round=%d; rank=%d", round, rank);
}

static int fence_shows_all(const char *job, int round, int rank, int size)
{
    char found[PMI2_MAX_VALLEN];
    int length, matches = 0;
    name_entry(round, rank);
    MUST(PMI2_KVS_Put(key, value));
    MUST(PMI2_KVS_Fence());
    for (int other = 0; other < size; other++) {
        name_entry(round, other);
        MUST(PMI2_KVS_Get(job, PMI2_ID_NULL, key, found, sizeof found, &length));
        matches += strcmp(found, value) == 0;
    }
    return matches == size;
}

int main(int argc, char **argv)
{
    char job[256], own[16], left[PMI2_MAX_VALLEN], right[PMI2_MAX_VALLEN], leader[16];
    int spawned, size, rank, app, place, places, found, fences = 0;
    MUST(PMI2_Init(&spawned, &size, &rank, &app));
    MUST(PMI2_Job_GetId(job, sizeof job));
    if (argc > 1 && strcmp(argv[1], "abort") == 0 && rank == size - 1)
        PMI2_Abort(1, "out of patience");

    snprintf(own, sizeof own, "%d", rank);
    MUST(PMIX_Ring(own, &place, &places, left, right, sizeof left));
    if (atoi(getenv("BANYAN_LOCAL_RANK")) == 0)
        MUST(PMI2_Info_PutNodeAttr("leader", own));
    MUST(PMI2_Info_GetNodeAttr("leader", leader, sizeof leader, &found, 1));
    for (int round = 0; round < FENCES; round++)
        fences += fence_shows_all(job, round, rank, size);
    printf("%d/%d ring=%s,%s leader=%s fences=%d\n", rank, size, left, right,
           found ? leader : "none", fences);
    return PMI2_Finalize();
}
