/* CRIU cannot dump an io_uring, and libuv makes one for every loop, whatever UV_USE_IO_URING says.
 * It only batches epoll_ctl with it, and does without on a kernel that has none. So libuv is told
 * that there is none. Everybody else gets the kernel's answer.
 *
 * libuv is often linked statically and stripped, as in uvloop and PyTorch. It is known by what it
 * asks for, together with one of its messages in the module that asks. */
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "replica/next.h"

#define IO_URING_SETUP "425" /* on both architectures */
#define FOR_ASSEMBLY __attribute__((used, visibility("hidden")))
enum { SETUP_SQPOLL = 1 << 1, SETUP_NO_SQARRAY = 1 << 16 };
enum { EPOLL_RING_ENTRIES = 256, FILE_RING_ENTRIES = 64 };
static const char MESSAGE[] = "libuv: io_uring_enter(";

struct parameters { /* the start of the kernel's io_uring_params */
    uint32_t sq_entries, cq_entries, flags, sq_thread_cpu;
};

struct module {
    uintptr_t caller, base;
    const ElfW(Phdr) *headers;
    int count;
};

static bool asks_as_libuv(uint32_t entries, const struct parameters *asked) {
    uint32_t flags = asked->flags & ~(uint32_t)SETUP_NO_SQARRAY;
    return !asked->cq_entries && !asked->sq_thread_cpu &&
           flags == (entries == FILE_RING_ENTRIES ? SETUP_SQPOLL : 0);
}

static int find_caller(struct dl_phdr_info *info, size_t size, void *argument) {
    (void)size;
    struct module *module = argument;
    *module = (struct module){module->caller, info->dlpi_addr, info->dlpi_phdr, info->dlpi_phnum};
    for (const ElfW(Phdr) *p = module->headers; p < module->headers + module->count; p++)
        if (p->p_type == PT_LOAD && module->caller - module->base - p->p_vaddr < p->p_memsz)
            return true;
    return false;
}

static bool holds_libuv(const void *caller) {
    static _Atomic(const char *) last_seen; /* saves searching a large library for each loop */
    const size_t length = sizeof MESSAGE - 1;
    struct module module = {.caller = (uintptr_t)caller};
    if (!dl_iterate_phdr(find_caller, &module)) return false;
    for (int i = module.count; i--;) { /* backwards, since constants follow the code */
        const ElfW(Phdr) *p = &module.headers[i];
        if (p->p_type != PT_LOAD || (p->p_flags & (PF_R | PF_W)) != PF_R || p->p_filesz < length)
            continue;
        const char *start = (const char *)(module.base + p->p_vaddr), *seen = last_seen;
        if ((uintptr_t)seen - (uintptr_t)start > p->p_filesz - length ||
            memcmp(seen, MESSAGE, length))
            seen = memmem(start, p->p_filesz, MESSAGE, length);
        if (seen) {
            last_seen = seen;
            return true;
        }
    }
    return false;
}

static bool user_wants_it(void) {
    const char *value = getenv("UV_USE_IO_URING");
    return value && *value >= '1' && *value <= '9';
}

/* Stands for libc's until our constructor has run. */
static long plain_syscall(long number, long a, long b, long c, long d, long e, long f) {
    return as_libc(raw_syscall(number, a, b, c, d, e, f));
}

typedef long (*syscall_function)(long, long, long, long, long, long, long);
FOR_ASSEMBLY syscall_function next_syscall = plain_syscall;

__attribute__((constructor)) static void find_next_syscall(void) {
    syscall_function next = next_function(&(struct next){.name = "syscall"});
    if (next) __atomic_store_n(&next_syscall, next, __ATOMIC_RELAXED);
}

FOR_ASSEMBLY long on_io_uring_setup(long number, long entries, long parameters) {
    int saved = errno;
    uint32_t count = (uint32_t)entries;
    /* The parameters are read last, so that others' bad pointers still get EFAULT. */
    bool refused = (count == EPOLL_RING_ENTRIES || count == FILE_RING_ENTRIES) && parameters &&
                   !user_wants_it() && holds_libuv(__builtin_return_address(0)) &&
                   asks_as_libuv(count, (const struct parameters *)parameters);
    errno = refused ? ENOSYS : saved;
    return refused ? -1 : next_syscall(number, entries, parameters, 0, 0, 0, 0);
}

/* `syscall` itself only jumps. It leaves the stack and the arguments as they are, so that clone,
 * vfork and calls from signal handlers behave just as they do with libc's. */
__asm__(
    ".pushsection .text\n"
    ".globl syscall\n"
    ".type syscall, %function\n"
    ".p2align 4\n"
    "syscall:\n"
    ".cfi_startproc\n"
#if defined(__x86_64__)
    "endbr64\n"
    "cmpl $" IO_URING_SETUP
    ", %edi\n"
    "je on_io_uring_setup\n"
    "jmp *next_syscall(%rip)\n"
#else
    "hint 34\n" /* bti c */
    "cmp w0, " IO_URING_SETUP
    "\n"
    "b.ne 1f\n"
    "b on_io_uring_setup\n"
    "1: adrp x16, next_syscall\n"
    "ldr x16, [x16, :lo12:next_syscall]\n"
    "br x16\n"
#endif
    ".cfi_endproc\n"
    ".size syscall, . - syscall\n"
    ".popsection");
