/* A stand-in for NVIDIA's driver, for tests only. It keeps "GPU memory" in host memory.
 *
 * $STANDIN_DIR holds its world:
 *   nvidiactl, nvidia-uvm   plain files that stand for the devices
 *   free                    bytes of free GPU memory
 *   capacity                in place of "free": what each GPU has before its tenants take theirs
 *   tenant.PID              made by it at each command: the GPU's number, and the bytes held there
 *   imported.PID            made by it: the bytes that it has imported from other processes
 *   memory.KEY              made by it: memory that a process has exported
 *   gpus, version           how many GPUs there are, and the driver's version, as NVML has them
 *   result                  the CUresult of a "fail-lock" fault
 *   faults, faults.PID      words that make it misbehave, read again at each use
 *   holding.PID             made by it while a "hold-" fault keeps it waiting
 */
#pragma once
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define TOTAL_MEMORY (81920 * MIB)
#define CONTEXT_BYTES (4 * MIB)
#define GPU_NAME "Stand-in (not a GPU)"
#define GPU_UUID "GPU-00112233-4455-6677-8899-aabbccddee%02x" /* ff for GPU 0, fe for GPU 1 */

enum { OK = 0, INVALID = 1, OUT_OF_MEMORY = 2, OS_ERROR = 304, WRONG_STATE = 401, NOT_READY = 600 };
enum { BROKEN_PROMISE = 999 }; /* the shim gave us something that libc would not have */
enum { RUNNING, LOCKED, CHECKPOINTED };

static inline int open_in_world(const char *name, bool of_this_process, int flags) {
    char path[1024];
    snprintf(path, sizeof path, of_this_process ? "%s/%s.%d" : "%s/%s", getenv("STANDIN_DIR"), name,
             getpid());
    return open(path, flags | O_CLOEXEC, 0600);
}

static inline char *read_world(const char *name, bool of_this_process, char text[static 512]) {
    int fd = open_in_world(name, of_this_process, O_RDONLY);
    ssize_t got = fd < 0 ? 0 : pread(fd, text, 511, 0);
    if (fd >= 0) close(fd);
    text[got < 0 ? 0 : got] = 0;
    return text;
}

static inline bool fault(const char *word) {
    char text[512];
    return strstr(read_world("faults", false, text), word) ||
           strstr(read_world("faults", true, text), word);
}

static inline size_t world_number(const char *name, size_t otherwise) {
    char text[512];
    return *read_world(name, false, text) ? strtoull(text, NULL, 10) : otherwise;
}

struct tenant {
    uint64_t pid, bytes, instances; /* as NVML lays it out */
};
enum { MAX_TENANTS = 64 };

/* Only in a world with a capacity. No opendir: a frozen thread may hold malloc's lock. */
static inline unsigned tenants(unsigned gpu, struct tenant found[static MAX_TENANTS]) {
    _Alignas(8) char names[8192];
    char text[512];
    unsigned count = 0, on;
    if (!world_number("capacity", 0)) return 0;
    int folder = open_in_world(".", false, O_RDONLY);
    for (long got; (got = syscall(SYS_getdents64, folder, names, sizeof names)) > 0;)
        for (long at = 0; at < got && count < MAX_TENANTS;) {
            const char *name = ((struct dirent64 *)(names + at))->d_name;
            struct tenant *next = found + count;
            at += ((struct dirent64 *)(names + at))->d_reclen;
            count += sscanf(name, "tenant.%lu", &next->pid) == 1 && !kill(next->pid, 0) &&
                     sscanf(read_world(name, false, text), "%u %lu", &on, &next->bytes) == 2 &&
                     on == gpu && next->bytes;
        }
    close(folder);
    return count;
}

static inline size_t free_on(unsigned gpu) {
    struct tenant found[MAX_TENANTS];
    size_t left = world_number("capacity", world_number("free", TOTAL_MEMORY));
    for (unsigned i = tenants(gpu, found); i--;)
        left -= found[i].bytes < left ? found[i].bytes : left;
    return left;
}

static inline size_t total_memory(void) {
    return fault("alone") ? world_number("capacity", 0) : TOTAL_MEMORY;
}

extern unsigned current_gpu;
static inline size_t free_memory(void) { return free_on(current_gpu); }

/* device.c */
struct allocation {
    char *base;
    size_t length;
};
enum { MAX_ALLOCATIONS = 256 };
extern struct allocation allocations[MAX_ALLOCATIONS];
extern volatile int state;
void open_devices(void);
void close_devices(void);
void rm_alloc(uint32_t class);
void rm_control(void);
void rm_free(void);
enum sharing_call {
    EXPORT_DESCRIPTOR,
    EXPORT_LEGACY,
    IMPORT_DESCRIPTOR,
    IMPORT_LEGACY,
    MAKE_MULTICAST,
    FREE_SHARED
};
void rm_share(enum sharing_call call, uint32_t object);
void hold(const char *word);

/* image.c */
int checkpoint(void);
int restore(unsigned gpu);
void publish_holdings(bool on_gpu);

/* sharing.c */
bool standin_awaits_ranks(void);

/* service.c */
void start_service(void);
