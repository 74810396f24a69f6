/* Lets a test hold a program at a point of its choice. */
#include <stdio.h>
#include <unistd.h>

/* Prints "ready", and waits until the file exists. */
static void await_file(const char *path)
{
    puts("ready");
    fflush(stdout);
    while (access(path, F_OK) != 0)
        usleep(10 * 1000);
}
