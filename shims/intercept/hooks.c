/* The way in. The shim interposes `ioctl` to notice libcuda: wrapping dlopen would change whose
 * RUNPATH applies. At libcuda's first ioctl its own import slots are pointed at the hooks below.
 * It interposes `pthread_create` too, since libcuda may start its service thread and never make an
 * ioctl: `cudaDriverGetVersion` is enough for that.
 * The hooks call libc through our imports, never through a saved slot: an unresolved slot would
 * make the loader overwrite our patch. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/library.h"
#include "base/old_glibc.h"
#include "base/settings.h"
#include "direct/path.h"
#include "intercept/phase.h"
#include "intercept/service.h"
#include "record/recorder.h"
#include "record/stacks.h"
#include "sharing/watch.h"
#include "staging/buffer.h"
#include "staging/path.h"

enum { NVIDIA_IOCTL_MAGIC = 'F' };

typedef int (*ioctl_function)(int, unsigned long, ...);
static _Atomic(ioctl_function) next_ioctl; /* the one behind ours */
static ioctl_function libcudas_ioctl;      /* the one that libcuda would have called */
static atomic_bool hooking;

typedef int (*create_function)(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
static _Atomic(create_function) next_create;
/* The process in which we look at who creates a thread, until libcuda is hooked. Not a forked child,
 * whose loader's lock may be taken for good. And none if another library's `ioctl` is ahead of
 * ours, since we would never learn that CUDA has started. */
static _Atomic long watched_pid;

enum moment { AT_FIRST_THREAD, AT_FIRST_IOCTL, LATE };

static int hook_ioctl(int fd, unsigned long request, void *arg) {
    int result = record_ioctl(libcudas_ioctl, fd, request, arg, &CALLER);
    if (!result) watch_ioctl(request, arg);
    return result;
}

static void *hook_mmap(void *addr, size_t length, int prot, int flags, int fd, off_t offset) {
    uint64_t start_ns = now_ns();
    unsigned marks = 0;
    if (flags & MAP_FIXED) staging_note_unmap(addr, length);
    void *result = in_phase ? staging_mmap(addr, length, prot, flags, fd, offset, &marks)
                            : mmap(addr, length, prot, flags, fd, offset);
    record_mmap(start_ns, addr, length, prot, flags, fd, offset, result, marks);
    return result;
}

static int hook_munmap(void *addr, size_t length) {
    uint64_t start_ns = now_ns();
    unsigned marks = 0;
    if (!in_phase) staging_note_unmap(addr, length);
    int result = in_phase ? staging_munmap(addr, length, &marks) : munmap(addr, length);
    record_munmap(start_ns, addr, length, result, marks);
    return result;
}

static void *hook_memmove(void *to, const void *from, size_t length) {
    return in_phase ? staging_memmove(to, from, length) : memmove(to, from, length);
}

static void after_fork(void) {
    hooking = false;
    service_forget();
    phase_forget();
    recorder_after_fork();
}

/* Unless it is `LATE`, the program has allocated nothing yet. */
static void hook(const struct library *libcuda, enum moment moment) {
    static bool started;
    if (!started) {
        /* Without this, a child would take its parent's buffers and threads for its own. */
        if (pthread_atfork(NULL, NULL, after_fork)) return;
        started = true;
        recorder_start();
    }
    bool maps = redirect(libcuda, "mmap", hook_mmap),
         copies = redirect(libcuda, "memcpy", hook_memmove);
    maps |= redirect(libcuda, "mmap64", hook_mmap);
    copies |= redirect(libcuda, "memmove", hook_memmove);
    bool unmaps = redirect(libcuda, "munmap", hook_munmap);
    /* A phase must not begin unless we will see it end. */
    bool phases =
        redirect(libcuda, "write", service_write) && redirect(libcuda, "read", service_read);
    staging_set_hooked(maps && copies && unmaps && phases);
    watched_pid = 0;
    if (moment == AT_FIRST_THREAD && phases) direct_expect();
    if (moment == AT_FIRST_IOCTL && phases) direct_start(libcuda);
    if (moment != AT_FIRST_THREAD) redirect(libcuda, "ioctl", hook_ioctl);
}

static void hook_once_at_a_time(const struct library *libcuda, enum moment moment) {
    if (atomic_exchange(&hooking, true)) return;
    int saved = errno;
    hook(libcuda, moment);
    hooking = false;
    errno = saved;
}

static int our_ioctl(int fd, unsigned long request, ...) __attribute__((alias("ioctl"), nothrow));

/* Also called from `ioctl`: another library's constructor may start CUDA before ours has run. */
__attribute__((constructor)) static void set_up(void) {
    int saved = errno;
    if (!next_ioctl) {
        settings_from_environment();
        next_create = (create_function)dlsym(RTLD_NEXT, "pthread_create");
        if (dlsym(RTLD_DEFAULT, "ioctl") == (void *)our_ioctl) watched_pid = sys(SYS_getpid);
        next_ioctl = libcudas_ioctl = (ioctl_function)dlsym(RTLD_NEXT, "ioctl");
    }
    errno = saved;
}

EXPORT int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *arg = va_arg(rest, void *);
    va_end(rest);
    if (!next_ioctl) set_up();
    if (!next_ioctl) return (int)syscall(SYS_ioctl, fd, request, arg);

    struct library libcuda;
    /* The search takes the loader's lock, which a frozen thread may hold during a phase. */
    if (_IOC_TYPE(request) != NVIDIA_IOCTL_MAGIC || in_phase ||
        !libcuda_at(__builtin_return_address(0), &libcuda))
        return next_ioctl(fd, request, arg);
    hook_once_at_a_time(&libcuda, AT_FIRST_IOCTL);
    return record_ioctl(libcudas_ioctl, fd, request, arg, &CALLER);
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*run)(void *), void *argument) {
    struct library libcuda;
    if (!next_create) set_up();
    if (watched_pid && watched_pid == sys(SYS_getpid) && libcuda_at((void *)run, &libcuda))
        hook_once_at_a_time(&libcuda, AT_FIRST_THREAD);
    return next_create(thread, attributes, run, argument);
}

/* The way in for a running process: a debugger loads this library and calls this, once libcuda is
 * initialised. Returns whether libcuda was found. */
EXPORT int ckptscope_attach(int fast) {
    struct library libcuda;
    if (!libcuda_at(NULL, &libcuda)) return false;
    /* Loaded this late, we are behind libc: a preloaded `ioctl` must still get libcuda's calls. */
    ioctl_function first = (ioctl_function)dlsym(RTLD_DEFAULT, "ioctl");
    if (first) libcudas_ioctl = first;
    settings.fast = fast;
    hook_once_at_a_time(&libcuda, LATE);
    return true;
}
