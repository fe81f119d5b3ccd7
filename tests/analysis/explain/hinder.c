/* Preloaded behind the shim, this slows one thing down while the stand-in's fault of that name is
 * set: "slow-faults", "slow-call" or "stall". With HINDER_CORES set, every core copies slowly.
 * With "lose-huge-pages", the process gets none from its fourth checkpoint on. */
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>

#include "standin.h"

#define LONG_NS 400000000
enum { PORTABLE_BATCH = 4096, STALLED_CHUNK = 5, STAGING_CLASS = 0x3e };

static bool slow_cores;
__attribute__((constructor)) static void set_up(void) { slow_cores = getenv("HINDER_CORES"); }

/* The shim's workers are no threads of libc's, so this goes straight to the kernel. */
static void pause_ns(long ns) { syscall(SYS_nanosleep, &(struct timespec){0, ns}, NULL); }

void *mmap(void *addr, size_t length, int prot, int flags, int fd, off_t offset) {
    if (flags & MAP_POPULATE && fault("slow-faults")) pause_ns(LONG_NS);
    return (void *)syscall(SYS_mmap, addr, length, prot, flags, fd, offset);
}

int ioctl(int fd, unsigned long request, uint32_t *arg) {
    int (*next)(int, unsigned long, void *) = dlsym(RTLD_NEXT, "ioctl");
    static unsigned checkpoints;
    if ((request & 0xffff) == ('F' << 8 | 0x2b) && arg[3] == STAGING_CLASS) { /* after the map */
        if (fault("slow-call")) pause_ns(LONG_NS);
        if (fault("lose-huge-pages") && ++checkpoints == 3) prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    }
    return next(fd, request, arg);
}

void *memmove(void *to, const void *from, size_t length) {
    static unsigned chunks;
    if (length == 2 * MIB && fault("stall") && ++chunks % STALLED_CHUNK == 0) pause_ns(LONG_NS / 4);
    bcopy(from, to, length);
    return to;
}

void *memcpy(void *to, const void *from, size_t length) {
    if (slow_cores && length == PORTABLE_BATCH) pause_ns(100000);
    bcopy(from, to, length);
    return to;
}
