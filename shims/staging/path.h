/* The staging path: the driver moves the data, and we speed up its buffer and its copies. */
#pragma once
#include <sys/types.h>

#include "base/path.h"

extern const struct participant staging_path;

/* Says whether libcuda's calls reach the functions below. */
void staging_set_hooked(bool hooked);

/* These stand in for libc's during a phase. `marks` gets the flags for the record. */
void *staging_mmap(void *addr, size_t length, int prot, int flags, int fd, off_t offset,
                   unsigned *marks);
int staging_munmap(void *addr, size_t length, unsigned *marks);
void *staging_memmove(void *to, const void *from, size_t length);
