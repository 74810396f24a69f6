/* A client of libpmix. Each rank prints one line, with the outcome of each thing that it asks. */
#include <pmix.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FENCES 3
/* Several pieces on the way between host and keeper. */
#define BLOB_BYTES (300 * 1000)

static pmix_proc_t self;

static pmix_proc_t peer(pmix_rank_t rank)
{
    pmix_proc_t other = self;
    other.rank = rank;
    return other;
}

/* Bytes that the library cannot compress. */
static char *blob_of(int round, pmix_rank_t rank)
{
    static char blob[BLOB_BYTES];
    srand(1 + round + FENCES * rank);
    for (size_t at = 0; at < sizeof blob; at++)
        blob[at] = (char)rand();
    return blob;
}

static int fence_shows_all(int round, uint32_t size)
{
    char key[PMIX_MAX_KEYLEN + 1];
    pmix_info_t collect = {.key = PMIX_COLLECT_DATA, .value = {PMIX_BOOL, {.flag = true}}};
    pmix_value_t own = {PMIX_BYTE_OBJECT, {.bo = {blob_of(round, self.rank), BLOB_BYTES}}}, *found;
    snprintf(key, sizeof key, "blob-%d", round);
    if (PMIx_Put(PMIX_GLOBAL, key, &own) || PMIx_Commit() || PMIx_Fence(NULL, 0, &collect, 1))
        return 0;
    for (pmix_rank_t rank = 0; rank < size; rank++) {
        pmix_proc_t other = peer(rank);
        if (PMIx_Get(&other, key, NULL, 0, &found) || found->data.bo.size != BLOB_BYTES
            || memcmp(found->data.bo.bytes, blob_of(round, rank), BLOB_BYTES) != 0)
            return 0;
    }
    return 1;
}

static const char *outcome(pmix_status_t status)
{
    return status == PMIX_SUCCESS ? "done" : "refused";
}

/* Expects two nodes with two ranks each, in blocks. With `greet`, it only connects. With `place`, it
 * prints its package rank and its locality. */
int main(int argc, char **argv)
{
    pmix_value_t *size, *found;
    pmix_status_t status = PMIx_Init(&self, NULL, 0);
    if (argc > 1 && strcmp(argv[1], "greet") == 0) {
        puts(outcome(status));
        return status || PMIx_Finalize(NULL, 0);
    }
    if (status)
        return 1;
    if (argc > 1 && strcmp(argv[1], "place") == 0) {
        pmix_value_t *package_rank;
        if (PMIx_Get(&self, PMIX_PACKAGE_RANK, NULL, 0, &package_rank)
            || PMIx_Get(&self, PMIX_LOCALITY_STRING, NULL, 0, &found))
            return 1;
        printf("%u %u %s\n", self.rank, package_rank->data.uint16, found->data.string);
        return PMIx_Finalize(NULL, 0) != PMIX_SUCCESS;
    }
    pmix_proc_t job = peer(PMIX_RANK_WILDCARD), remote = peer(self.rank ^ 2);
    if (PMIx_Get(&job, PMIX_JOB_SIZE, NULL, 0, &size))
        return 1;

    pmix_proc_t near[] = {peer(self.rank & 2), peer(self.rank | 1)};
    pmix_proc_t far[] = {peer(self.rank & 1), peer(self.rank | 2)};
    pmix_value_t own = {PMIX_UINT32, {.uint32 = self.rank}};
    pmix_info_t *results;
    size_t result_count;
    if (PMIx_Put(PMIX_GLOBAL, "unfenced", &own) || PMIx_Commit())
        return 1;
    int is_fetched = !PMIx_Get(&remote, "unfenced", NULL, 0, &found) && found->data.uint32 == remote.rank;
    printf("fetch=%s", outcome(!is_fetched));
    printf(" missing=%s", outcome(PMIx_Get(&remote, "missing", NULL, 0, &found)));
    printf(" near=%s", outcome(PMIx_Fence(near, 2, NULL, 0)));
    printf(" far=%s", outcome(PMIx_Fence(far, 2, NULL, 0)));
    const char *group = self.rank & 1 ? "odd" : "even";
    printf(" group=%s", outcome(PMIx_Group_construct(group, far, 2, NULL, 0, &results, &result_count)
                                || PMIx_Group_destruct(group, NULL, 0)));
    printf(" grow=%s", outcome(PMIx_Allocation_request(PMIX_ALLOC_EXTEND, NULL, 0, &results, &result_count)));
    int fences = 0;
    for (int round = 0; round < FENCES; round++)
        fences += fence_shows_all(round, size->data.uint32);
    printf(" fences=%d\n", fences);
    return PMIx_Finalize(NULL, 0) != PMIX_SUCCESS;
}
