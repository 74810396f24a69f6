/* Implements yogrt.h by running `banyan timeleft`, so that the library needs to know no protocol. */
#define _GNU_SOURCE
#include "yogrt.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* In seconds: how long the command may take, and the longest wait before it is run again after a failure. */
enum { ANSWER_TIMEOUT = 5, RETRY_INTERVAL = 60 };
enum { UNKNOWN = -1 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool is_initialized, is_rank_0, has_failed;
static int interval1 = 900, interval2 = 300, interval2_start = 1800, fudge_factor, debug;
/* The seconds that were left at the time `known_at`. */
static int known_left = UNKNOWN;
static time_t known_at, asked_at;

static time_t monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec;
}

static int clamp(long long number) {
    return number < 0 ? 0 : number > INT_MAX ? INT_MAX : (int)number;
}

/* Leaves `number` as it is unless `text` is a whole number. */
static bool parse(const char *text, long long *number) {
    char *end;
    long long parsed = text ? strtoll(text, &end, 10) : 0;
    if (!text || end == text || (*end && *end != '\n'))
        return false;
    *number = parsed;
    return true;
}

static bool read_variable(const char *name, int *value) {
    long long number;
    bool is_set = parse(getenv(name), &number);
    if (is_set)
        *value = clamp(number);
    return is_set;
}

static void enter(void) {
    /* The ranks of an mpirun inherit the later variables from its script. */
    static const char *const rank_names[] = {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "BANYAN_RANK",
                                             "SLURM_PROCID"};
    pthread_mutex_lock(&lock);
    if (is_initialized)
        return;
    int rank = 0;
    for (size_t index = 0; index < sizeof rank_names / sizeof *rank_names; index++)
        if (read_variable(rank_names[index], &rank))
            break;
    is_initialized = true;
    is_rank_0 = rank == 0;
    read_variable("YOGRT_INTERVAL1", &interval1);
    read_variable("YOGRT_INTERVAL2", &interval2);
    read_variable("YOGRT_INTERVAL2_START", &interval2_start);
    read_variable("YOGRT_FUDGE_FACTOR", &fudge_factor);
    read_variable("YOGRT_DEBUG", &debug);
    read_variable("YOGRT_REMAINING", &known_left);
    known_at = asked_at = monotonic_seconds();
}

static int leave(int result) {
    pthread_mutex_unlock(&lock);
    return result;
}

/* Returns the command's process id, or 0. */
static pid_t start_command(int output) {
    char *const arguments[] = {"banyan", "timeleft", NULL};
    posix_spawn_file_actions_t actions;
    pid_t child = 0;
    if (posix_spawn_file_actions_init(&actions))
        return 0;
    if (posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO) ||
        posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0) ||
        (!debug && posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0)) ||
        posix_spawnp(&child, arguments[0], &actions, NULL, arguments, environ))
        child = 0;
    posix_spawn_file_actions_destroy(&actions);
    return child;
}

/* Reads to the end of `input`. Returns false if that takes too long, or the text does not fit. */
static bool read_answer(int input, char *text, size_t size) {
    time_t deadline = monotonic_seconds() + ANSWER_TIMEOUT;
    for (size_t length = 0; length + 1 < size && monotonic_seconds() < deadline;) {
        struct pollfd readable = {.fd = input, .events = POLLIN};
        ssize_t count = poll(&readable, 1, 1000) > 0 ? read(input, text + length, size - 1 - length) : -1;
        if (count == 0)
            return true;
        length += count > 0 ? (size_t)count : 0;
    }
    return false;
}

static int ask_instance(void) {
    char text[32] = {0};
    long long seconds;
    int ends[2];
    if (!getenv("BANYAN_JOB_ID") || pipe2(ends, O_CLOEXEC))
        return UNKNOWN;
    pid_t child = start_command(ends[1]);
    close(ends[1]);
    bool has_answer = child && read_answer(ends[0], text, sizeof text);
    close(ends[0]);
    /* The application may reap children itself. So the exit status is not used, and only a child that is known
     * to be ours still is killed. */
    if (child && waitpid(child, NULL, WNOHANG) == 0) {
        if (!has_answer)
            kill(child, SIGKILL);
        while (waitpid(child, NULL, 0) < 0 && errno == EINTR) {
        }
    }
    if (has_answer && strcmp(text, "unlimited\n") == 0)
        return INT_MAX;
    return has_answer && parse(text, &seconds) ? clamp(seconds) : UNKNOWN;
}

static int time_to_original_end(void) {
    long long end;
    return parse(getenv("SLURM_JOB_END_TIME"), &end) && end > 0 ? clamp(end - time(NULL)) : INT_MAX;
}

static int counted_down(time_t now) {
    return known_left == INT_MAX ? INT_MAX : clamp(known_left - (now - known_at));
}

static bool is_stale(time_t now) {
    int interval = counted_down(now) > interval2_start ? interval1 : interval2;
    if (has_failed)
        return now - asked_at >= (interval < RETRY_INTERVAL ? interval : RETRY_INTERVAL);
    /* The job may have been suspended or extended, so a countdown that has run out is checked. */
    return now - asked_at >= interval || (known_left > 0 && counted_down(now) == 0);
}

int yogrt_remaining(void) {
    enter();
    if (!is_rank_0)
        return leave(-1);
    if (known_left == UNKNOWN || is_stale(monotonic_seconds())) {
        int saved_errno = errno, answer = ask_instance();
        asked_at = monotonic_seconds();
        has_failed = answer == UNKNOWN;
        if (!has_failed || known_left == UNKNOWN) {
            known_left = has_failed ? time_to_original_end() : answer;
            known_at = asked_at;
        }
        if (debug)
            fprintf(stderr, "yogrt: %s; %d s left\n", has_failed ? "no answer" : "answered", counted_down(asked_at));
        errno = saved_errno;
    }
    int left = counted_down(monotonic_seconds());
    return leave(left == INT_MAX ? INT_MAX : clamp((long long)left - fudge_factor));
}

void yogrt_set_remaining(int seconds) {
    enter();
    known_left = clamp(seconds);
    known_at = asked_at = monotonic_seconds();
    has_failed = false;
    leave(0);
}

/* The names that end in an underscore are for Fortran, where a function that begins with i is an integer. */
int iyogrt_remaining_(void) {
    return yogrt_remaining();
}

void yogrt_set_remaining_(const int *seconds) {
    yogrt_set_remaining(*seconds);
}

#define ACCESSORS(name)                                                                                                \
    void yogrt_set_##name(int value) {                                                                                 \
        enter();                                                                                                       \
        name = clamp(value);                                                                                           \
        leave(0);                                                                                                      \
    }                                                                                                                  \
    int yogrt_get_##name(void) {                                                                                       \
        enter();                                                                                                       \
        return leave(name);                                                                                            \
    }                                                                                                                  \
    void yogrt_set_##name##_(const int *value) { yogrt_set_##name(*value); }                                           \
    int iyogrt_get_##name##_(void) { return yogrt_get_##name(); }

ACCESSORS(interval1)
ACCESSORS(interval2)
ACCESSORS(interval2_start)
ACCESSORS(fudge_factor)
ACCESSORS(debug)
