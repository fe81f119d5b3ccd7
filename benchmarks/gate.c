/* Built by benchmarks/gate.py. It makes one call of the driver's over and over. */
#include <time.h>

double nanoseconds_a_call(int (*function)(void *, int *), long count) {
    struct timespec start, end;
    int answer;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long i = 0; i < count; i++)
        if (function(0, &answer)) return -1;
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / count;
}
