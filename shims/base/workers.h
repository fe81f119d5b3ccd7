/* Threads made by raw clone. Under CRIU the other threads are frozen and may hold libc's locks,
 * so pthread_create can hang. These threads share their creator's thread-local storage: their
 * code must not touch errno or any libc state. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_WORKERS = 32, WORKER_STACK = 64 << 10 };

struct workers {
    void (*work)(unsigned index);
    unsigned count;
    struct worker {
        _Alignas(64) char stack[WORKER_STACK];
        struct workers *workers;
        int tid;
        atomic_int alive; /* the kernel clears it when the thread ends */
    } each[MAX_WORKERS];
};

/* Start threads until there are `count`, or until one cannot be started. */
void workers_start(struct workers *workers, unsigned count, void (*work)(unsigned index));

/* True once every thread has ended and has left /proc/PID/task. False after `patience_ns`. */
bool workers_join(struct workers *workers, uint64_t patience_ns);
