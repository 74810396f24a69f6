/* Prints yogrt_remaining(). With the name of a file, it then waits for that file, and prints first the cached value
 * and then a fresh one. */
#include <stdio.h>
#include <unistd.h>
#include <yogrt.h>

int main(int count, char **arguments) {
    printf("%d\n", yogrt_remaining());
    fflush(stdout);
    if (count < 2)
        return 0;
    while (access(arguments[1], F_OK))
        usleep(10000);
    printf("%d\n", yogrt_remaining());
    yogrt_set_interval1(0);
    printf("%d\n", yogrt_remaining());
    return yogrt_get_interval1();
}
