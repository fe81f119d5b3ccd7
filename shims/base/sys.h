/* System calls without libc's wrappers. They return -errno and leave errno alone, take no lock
 * and are no cancellation point, so raw threads may use them too. */
#pragma once
#include <fcntl.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif
#ifndef MADV_COLD
#define MADV_COLD 20
#endif
#ifndef MADV_FREE
#define MADV_FREE 8
#endif

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define HUGE_PAGE (2 * MIB)
#define MICROSECOND 1000ull
#define MILLISECOND 1000000ull
#define SECOND 1000000000ull
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define EXPORT __attribute__((visibility("default")))

/* The default model would call malloc on a thread's first use. */
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

static inline long raw_syscall(long number, long a, long b, long c, long d, long e, long f) {
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b,
                     x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e,
                     x5 __asm__("x5") = f;
    __asm__ volatile("svc 0"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
#else
#error "ckptscope runs on x86-64 and aarch64, as NVIDIA's driver does"
#endif
}

#define SYS_PADDED(n, a, b, c, d, e, f, ...) \
    raw_syscall(n, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define sys(...) SYS_PADDED(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)

static inline bool failed(long result) { return result < 0 && result > -4096; }
static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t larger(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

/* Private memory without malloc, whose lock a frozen thread may hold. NULL if there is none. */
static inline void *map_zeros(size_t length) {
    long base = sys(SYS_mmap, NULL, length, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return failed(base) ? NULL : (void *)base;
}

static inline void unmap(void *base, size_t length) {
    if (base && length) sys(SYS_munmap, base, length);
}

/* The same on a huge page's boundary, and in huge pages if the kernel will. Whole pages only. */
static inline char *map_huge(size_t length) {
    char *mapped = map_zeros(length + HUGE_PAGE);
    if (!mapped) return NULL;
    size_t before = -(uintptr_t)mapped % HUGE_PAGE;
    unmap(mapped, before);
    unmap(mapped + before + length, HUGE_PAGE - before);
    sys(SYS_madvise, mapped + before, length, MADV_HUGEPAGE);
    return mapped + before;
}

/* Moves such a mapping to a longer one, so that its huge pages stay whole. After a failure it is
 * where it was; the kernel may have unmapped the new address already, so that is not ours to unmap.
 */
static inline char *grow_huge(char *base, size_t length, size_t new_length) {
    char *moved = map_huge(new_length);
    if (!moved ||
        failed(sys(SYS_mremap, base, length, new_length, MREMAP_MAYMOVE | MREMAP_FIXED, moved)))
        return NULL;
    return moved;
}

static inline void nap(uint64_t ns) { sys(SYS_nanosleep, &(struct timespec){.tv_nsec = (long)ns}); }

/* AT_PAGESZ is always there, so this does not set errno. */
static inline size_t page_size(void) { return getauxval(AT_PAGESZ); }

static inline uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

/* Up to room - 1 bytes of a file, with a NUL behind them. Returns 0 if it cannot be read. */
static inline size_t read_file(const char *path, char *text, size_t room) {
    long fd = sys(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), got;
    size_t length = 0;
    if (fd >= 0) {
        while (length < room - 1 && (got = sys(SYS_read, fd, text + length, room - 1 - length)) > 0)
            length += (size_t)got;
        sys(SYS_close, fd);
    }
    text[length] = 0;
    return length;
}
