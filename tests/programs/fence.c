/* Speaks PMI-1 on PMI_FD with no library, so that it runs under any launcher.
 *
 *   fence KEYS        each rank puts KEYS values of 1000 bytes, enters the barrier, checks a sample
 *                     of every rank's values, and prints "fenced"
 *   fence KEYS FILE   the same, but rank 0 enters the barrier only once FILE exists, and each rank
 *                     prints "ready" before it
 *   fence map         each rank prints its rank and the process mapping, or "none"
 */
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "gate.h"

#define VALUE_BYTES 1000
#define SAMPLES 8

static FILE *requests, *replies;
static char reply[4096], space[256], value[VALUE_BYTES + 1];

static void fail(const char *what)
{
    fprintf(stderr, "%s; the last reply was: %s\n", what, reply);
    exit(1);
}

/* Sends one line and reads one, and says whether that reports success. */
__attribute__((format(printf, 1, 2))) static int ask(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vfprintf(requests, format, arguments);
    va_end(arguments);
    if (fputc('\n', requests) == EOF || fflush(requests) || !fgets(reply, sizeof reply, replies))
        fail("the launcher hung up");
    const char *code = strstr(reply, " rc=");
    return !code || atoi(code + strlen(" rc=")) == 0;
}

static const char *field(const char *name)
{
    char *start = strstr(reply, name);
    if (!start)
        fail("a field is missing");
    start += strlen(name);
    start[strcspn(start, " \n")] = '\0';
    return start;
}

static int number_in(const char *variable)
{
    if (!getenv(variable))
        fail("a PMI variable is missing");
    return atoi(getenv(variable));
}

static const char *value_of(int rank, int key)
{
    uint64_t state = (uint64_t)rank << 32 | (uint32_t)key;
    for (int at = 0; at < VALUE_BYTES; at++) {
        state = state * 6364136223846793005u + 1;
        value[at] = 'a' + (state >> 60);
    }
    return value;
}

static void exchange(int rank, int size, int keys, const char *gate)
{
    for (int key = 0; key < keys; key++)
        if (!ask("cmd=put kvsname=%s key=k%d-%d value=%s", space, rank, key, value_of(rank, key)))
            fail("a put was refused");
    if (gate)
        await_file(rank == 0 ? gate : ".");
    if (!ask("cmd=barrier_in"))
        fail("the barrier failed");
    for (int other = 0; other < size; other++)
        for (int key = keys - 1; key >= 0; key -= keys / SAMPLES + 1)
            if (!ask("cmd=get kvsname=%s key=k%d-%d", space, other, key)
                || strcmp(field(" value="), value_of(other, key)) != 0)
                fail("a value is wrong");
    puts("fenced");
}

int main(int argc, char **argv)
{
    int rank = number_in("PMI_RANK"), size = number_in("PMI_SIZE");
    requests = fdopen(number_in("PMI_FD"), "w");
    replies = fdopen(dup(number_in("PMI_FD")), "r");
    if (argc < 2 || !requests || !replies || !ask("cmd=init pmi_version=1 pmi_subversion=1"))
        fail("cannot begin");
    ask("cmd=get_my_kvsname");
    snprintf(space, sizeof space, "%s", field(" kvsname="));
    if (strcmp(argv[1], "map") == 0) {
        int is_there = ask("cmd=get kvsname=%s key=PMI_process_mapping", space);
        printf("%d %s\n", rank, is_there ? field(" value=") : "none");
    } else {
        exchange(rank, size, atoi(argv[1]), argv[2]);
    }
    return !ask("cmd=finalize");
}
