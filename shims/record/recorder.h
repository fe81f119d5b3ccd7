/* Turns libcuda's calls into rows. It copies bytes and decodes nothing. No function here changes
 * errno, and each returns at once while nothing is being recorded. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/layout.h"

/* Into the folder in the settings, if there is one. */
void recorder_start(void);
void recorder_stop(void);
int recorder_error(void); /* the errno that kept the last recording from starting, or 0 */

void recorder_after_fork(void); /* the child starts a segment of its own with its first ioctl */

/* Makes the call itself, through `real`, in order to copy its bytes before and after. */
int record_ioctl(int (*real)(int, unsigned long, ...), int fd, unsigned long request, void *arg,
                 const struct caller *caller);

/* These follow the call, and take its errno from errno. */
void record_mmap(uint64_t start_ns, void *addr, size_t length, int prot, int flags, int fd,
                 off_t offset, void *result, unsigned marks);
void record_munmap(uint64_t start_ns, void *addr, size_t length, int result, unsigned marks);
void record_pipe(int kind, uint64_t start_ns, int fd, const void *data, ssize_t result);
void record_copy(uint64_t start_ns, const void *staged, const void *other, size_t length,
                 unsigned marks, unsigned threads);

/* A step of the direct path, and the bytes of GPU memory that it dealt with. */
struct step_record {
    uint32_t step;
    uint64_t start_ns, length, zeros;
    uint64_t moved; /* over the link */
    unsigned marks, threads;
    bool failed;
};

void record_step(struct step_record step); /* which has just ended */
