/* Preloaded behind the shim, this plays the kernel module. It answers the stand-in libcuda's
 * ioctls and changes their bytes, so that a recording has a before and an after. For a client that
 * opens /dev/nvidia* itself, as the guard does, it plays the resource manager (RM) strictly.
 *
 * RM's faults:
 *   no-rm               /dev/nvidiactl is not there
 *   deny-gpu-N          GPU N may not be opened, as in a container
 *   sleeping-gpu-N      nobody has GPU N open
 *   other-machine       every GPU has another UUID
 *   host-pids           nothing is charged to the pid that a process knows itself by
 *   numa-gpu            GPU memory is a NUMA node of the host
 *   rm-fails-HEX;       that control or class fails with NV_ERR_NOT_SUPPORTED
 */
#include <errno.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "standin.h"

enum { NO_PERMISSION = 0x1b, BAD_ARGUMENT = 0x1f, BAD_HANDLE = 0x33, NOT_SUPPORTED = 0x56 };
enum { CLIENT = 0x41d00002, MAX_GPUS = 32 };
/* A GPU's four numbers all differ, so that a client that confuses them fails. */
enum { FIRST_ID = 0x100, FIRST_MINOR = 40, FIRST_INSTANCE = 7 };
/* The file position tells which device a descriptor stands for: this, plus the minor number. */
enum { OPENED = 1 << 20, CONTROL_MINOR = 255 };

/* Each thread has a client of its own, as the gateway's moves have. */
static __thread struct {
    bool has_client;
    uint32_t device, subdevice;
    unsigned gpu;          /* of that device */
    int gpu_fds[MAX_GPUS]; /* the last one opened for each */
} rm;

static bool fault_of(const char *format, unsigned number) {
    char word[32];
    snprintf(word, sizeof word, format, number);
    return fault(word);
}

static unsigned gpu_count(void) { return world_number("gpus", 1); }
static long minor_of(int fd) { return syscall(SYS_lseek, fd, 0, SEEK_CUR) - OPENED; }

static int open_device(const char *path) {
    unsigned minor = CONTROL_MINOR;
    bool is_gpu = sscanf(path, "/dev/nvidia%u", &minor) == 1;
    unsigned gpu = minor - FIRST_MINOR;
    if (is_gpu ? gpu >= gpu_count() : fault("no-rm")) return errno = ENOENT, -1;
    if (is_gpu && fault_of("deny-gpu-%u", gpu)) return errno = EPERM, -1;
    if (is_gpu && fault_of("sleeping-gpu-%u", gpu)) abort(); /* this would take seconds */
    int fd = open_in_world(path + strlen("/dev/"), false, O_RDWR | O_CREAT);
    lseek(fd, OPENED + minor, SEEK_SET);
    if (is_gpu) rm.gpu_fds[gpu] = fd;
    return fd;
}

static uint32_t fb_info(uint32_t count, uint32_t *items) {
    for (; count--; items += 2) {
        if (*items != 9 && *items != 22) return BAD_ARGUMENT;
        items[1] = (*items == 9 ? total_memory() : free_on(rm.gpu)) >> 10;
    }
    return OK;
}

/* UVM duplicates what libcuda allocates, so nearly all of it counts as shared and owned. */
static void describe_pid(uint32_t pid, uint64_t *data) {
    char text[512], name[32];
    unsigned on = 0;
    uint64_t bytes;
    snprintf(name, sizeof name, "tenant.%u", pid);
    if (sscanf(read_world(name, false, text), "%u %lu", &on, &bytes) == 2 && on == rm.gpu) {
        data[0] = bytes / 16;
        data[1] = bytes - data[0];
    }
    snprintf(name, sizeof name, "imported.%u", pid);
    data[2] = on == rm.gpu ? world_number(name, 0) : 0;
}

static uint32_t pid_info(uint32_t *params) {
    enum { ITEM_WORDS = 18 };
    for (uint32_t count = params[0], *item = params + 2; count--; item += ITEM_WORDS) {
        if (item[1]) return BAD_ARGUMENT;
        if (!fault("host-pids")) describe_pid(item[0], (uint64_t *)(item + 4));
    }
    return OK;
}

/* One that has ended holds nothing, though its parent may not have collected it. */
static bool is_alive(uint32_t pid) {
    char path[64], first;
    snprintf(path, sizeof path, "/proc/%u/exe", pid);
    return readlink(path, &first, 1) > 0;
}

static uint32_t list_pids(uint32_t *params) {
    _Alignas(8) char names[8192];
    uint32_t *count = params + 2, *pids = params + 3, pid;
    if (params[0] || params[1] != 0x2080) return BAD_ARGUMENT;
    int folder = open_in_world(".", false, O_RDONLY);
    for (long got; (got = syscall(SYS_getdents64, folder, names, sizeof names)) > 0;)
        for (long at = 0; at < got; at += ((struct dirent64 *)(names + at))->d_reclen) {
            const char *name = ((struct dirent64 *)(names + at))->d_name;
            bool listed = sscanf(name, "tenant.%u", &pid) || sscanf(name, "imported.%u", &pid);
            for (uint32_t i = 0; listed && i < *count; i++) listed = pids[i] != pid;
            if (listed && is_alive(pid)) pids[(*count)++] = pid;
        }
    close(folder);
    return OK;
}

static uint32_t control(uint32_t object, uint32_t cmd, uint32_t *params, uint32_t size) {
    if (object != (cmd >> 16 ? rm.subdevice : CLIENT) || !object) return BAD_HANDLE;
    if (fault_of("rm-fails-%x;", cmd)) return NOT_SUPPORTED;
    if (cmd == 0x201 && size == 128) {
        memset(params, 0xff, size);
        for (unsigned gpu = gpu_count(); gpu--;)
            if (!fault_of("sleeping-gpu-%u", gpu)) *params++ = FIRST_ID + gpu;
    } else if (cmd == 0x205 && size == 32 && params[0] - FIRST_ID < gpu_count()) {
        params[2] = params[0] - FIRST_ID + FIRST_INSTANCE;
        params[7] = fault("numa-gpu") ? 1 : -1;
    } else if (cmd == 0x2080014a && size == 268 && params[1] == 2) {
        uint8_t *uuid = (uint8_t *)(params + 3);
        for (unsigned i = 0; i < 16; i++) uuid[i] = 0x11 * i;
        uuid[0] += fault("other-machine");
        uuid[15] -= rm.gpu;
        params[2] = 16;
    } else if (cmd == 0x20801301 && size == 16) return fb_info(*params, *(uint32_t **)(params + 2));
    else if (cmd == 0x20801303 && size == 1028) return fb_info(*params, params + 1);
    else if (cmd == 0x2080018d && size == 3812) return list_pids(params);
    else if (cmd == 0x2080018e && size == 14408) return pid_info(params);
    else return BAD_ARGUMENT;
    return OK;
}

static uint32_t allocate(uint32_t *arg) {
    const uint32_t *params = *(uint32_t **)(arg + 4), class = arg[3];
    if (fault_of("rm-fails-%x;", class)) return NOT_SUPPORTED;
    if (class == 0x41) {
        if (rm.has_client) abort(); /* the last one was never freed */
        rm.has_client = true;
        arg[2] = CLIENT;
    } else if (!rm.has_client || arg[0] != CLIENT) {
        return BAD_HANDLE;
    } else if (class == 0x80 && arg[1] == CLIENT && !rm.device) {
        if ((rm.gpu = params[0] - FIRST_INSTANCE) >= gpu_count()) return BAD_ARGUMENT;
        if (minor_of(rm.gpu_fds[rm.gpu]) != FIRST_MINOR + rm.gpu) return NO_PERMISSION;
        rm.device = arg[2];
    } else if (class == 0x2080 && rm.device && arg[1] == rm.device && !params[0]) {
        rm.subdevice = arg[2];
    } else return BAD_ARGUMENT;
    return OK;
}

static uint32_t release(const uint32_t *arg) {
    if (arg[0] != CLIENT || (arg[2] != CLIENT && arg[2] != rm.device)) return BAD_HANDLE;
    rm.device = rm.subdevice = 0;
    rm.has_client = arg[2] != CLIENT;
    return OK;
}

static void list_cards(uint32_t *card) {
    for (unsigned gpu = 0; gpu < gpu_count(); gpu++, card += 18) {
        card[0] = true;
        card[4] = FIRST_ID + gpu;
        card[14] = FIRST_MINOR + gpu;
    }
}

static int answer_as_rm(long minor, unsigned long request, uint32_t *arg) {
    bool on_control = minor == CONTROL_MINOR;
    if (on_control && request == 0xc90046c8) list_cards(arg);
    else if (on_control && request == 0xc030462b) arg[10] = allocate(arg);
    else if (on_control && request == 0xc0104629) arg[3] = release(arg);
    else if (on_control && request == 0xc020462a && arg[0] == CLIENT)
        arg[7] = control(arg[1], arg[2], *(uint32_t **)(arg + 4), arg[6]);
    else if (on_control || request != 0xc00446c9 || minor_of(*arg) != CONTROL_MINOR)
        return errno = EINVAL, -1;
    return 0;
}

static int answer(int fd, unsigned long request, uint32_t *arg) {
    int saved = errno, result = syscall(SYS_ioctl, fd, request, arg);
    if (result >= 0 || errno != ENOTTY || (_IOC_TYPE(request) != 'F' && request != 34))
        return result;
    long minor = minor_of(fd);
    errno = (uintptr_t)arg < 4096 ? EFAULT : saved;
    if ((uintptr_t)arg < 4096) return -1;
    if (minor >= 0) return answer_as_rm(minor, request, arg);
    if (_IOC_NR(request) == 0x2a && arg[2] == 0x201) **(uint32_t **)(arg + 4) = 0x100;
    if (_IOC_NR(request) == 0x2a && arg[2] == 0xdead) _exit(9);
    return 0;
}

int entry(int fd, unsigned long request, void *arg) __asm__("ioctl");
int entry(int fd, unsigned long request, void *arg) { return answer(fd, request, arg); }

int open_entry(const char *path, int flags, ...) __asm__("open");
int open_entry(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    if (!strncmp(path, "/dev/nvidia", 11) && getenv("STANDIN_DIR")) return open_device(path);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
