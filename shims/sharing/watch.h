/* Sharing as libcuda's ioctls show it, for where the direct path's hooks do not follow it. The
 * kernel module's own count misses imports of host memory, and those whose owner has ended. */
#pragma once
#include <stdbool.h>

/* After an ioctl that succeeded, on any thread. */
void watch_ioctl(unsigned long request, const void *arg);

struct watched {
    bool has_exported_descriptor, has_exported_legacy; /* ever */
    bool imports, multicast_or_fabric;                 /* now */
};
struct watched watch_describe(void);

void watch_forget(void); /* in a forked child */
