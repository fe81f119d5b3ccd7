#include "sharing/descriptors.h"

#include <dirent.h>
#include <errno.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/text.h"

#define FIRST_ID (1ull << 61)
#define PLACEHOLDER_MAGIC 0x6c6f6874706b63ull
enum { MEMFD_CLOSES_ON_EXEC = 1 };

/* The contents of the memfd. The program may pass it on, so an import accepts it too. */
struct placeholder {
    uint64_t magic, owner, id;
};

static atomic_bool some_are_aside;

uint64_t new_share_id(void) {
    uint64_t bits;
    return sys(SYS_getrandom, &bits, sizeof bits, 0) == sizeof bits ? FIRST_ID + bits % FIRST_ID
                                                                    : 0;
}

static struct flock lock_on(uint64_t id, short type) {
    return (struct flock){.l_type = type, .l_start = (off_t)id, .l_len = 1};
}

bool descriptor_mark(int fd, uint64_t id) {
    struct flock lock = lock_on(id, F_RDLCK);
    return !sys(SYS_fcntl, fd, F_OFD_SETLK, &lock) &&
           !sys(SYS_fcntl, fd, F_SETOWN, sys(SYS_getpid));
}

/* Only fdinfo lists a file's own locks. Each line ends with the last byte that is locked. */
static uint64_t locked_id(int fd) {
    char name[48], info[1024];
    struct text path = TEXT(name);
    put(&path, "/proc/self/fdinfo/");
    put_number(&path, (uint64_t)fd);
    read_file(name, info, sizeof info);
    for (const char *line = info; (line = strstr(line, "OFDLCK")); line++) {
        const char *last = line + strcspn(line, "\n");
        uint64_t id;
        while (last > line && *last != ' ') last--;
        if (scan_number(last, &id) && id / FIRST_ID == 1) return id;
    }
    return 0;
}

static struct mark mark_of_device(int fd) {
    long owner = sys(SYS_fcntl, fd, F_GETOWN);
    uint64_t id = owner > 0 ? locked_id(fd) : 0;
    return (struct mark){id ? (uint32_t)owner : 0, id, false};
}

static struct mark mark_of_placeholder(int fd) {
    struct placeholder found;
    struct stat status;
    if (sys(SYS_fstat, fd, &status) || !S_ISREG(status.st_mode) || status.st_nlink ||
        status.st_size != sizeof found ||
        sys(SYS_pread64, fd, &found, sizeof found, 0) != sizeof found ||
        found.magic != PLACEHOLDER_MAGIC)
        return (struct mark){0};
    return (struct mark){(uint32_t)found.owner, found.id, true};
}

struct mark descriptor_read_mark(int fd) {
    struct mark mark = mark_of_device(fd);
    return mark.owner ? mark : mark_of_placeholder(fd);
}

/* By libc's `open`, as the guard's survey is. */
bool descriptor_exists(uint64_t id) {
    struct flock lock = lock_on(id, F_WRLCK);
    int saved = errno, device = open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
    bool none =
        device >= 0 && !sys(SYS_fcntl, device, F_OFD_GETLK, &lock) && lock.l_type == F_UNLCK;
    if (device >= 0) sys(SYS_close, device);
    errno = saved;
    return !none;
}

/* Returns false if they cannot be listed. */
static bool each_descriptor(void (*visit)(int fd, void *argument), void *argument) {
    _Alignas(8) char names[4096];
    long folder = sys(SYS_openat, AT_FDCWD, "/proc/self/fd", O_RDONLY | O_CLOEXEC), got;
    if (folder < 0) return false;
    while ((got = sys(SYS_getdents64, folder, names, sizeof names)) > 0)
        for (long at = 0; at < got; at += ((struct dirent64 *)(names + at))->d_reclen) {
            uint64_t fd;
            if (scan_number(((struct dirent64 *)(names + at))->d_name, &fd))
                visit((int)fd, argument);
        }
    sys(SYS_close, folder);
    return true;
}

/* Puts `with` at that number if the same mark is still there, and closes it. The program's threads
 * go on running, so as little as can be lies between the look and the change. */
static void replace(int fd, struct mark was, int with) {
    long flags = sys(SYS_fcntl, fd, F_GETFD);
    struct mark is = was.is_placeholder ? mark_of_placeholder(fd) : mark_of_device(fd);
    if (flags >= 0 && is.owner == was.owner && is.id == was.id &&
        (was.is_placeholder || sys(SYS_fcntl, fd, F_GETOWN) == was.owner))
        sys(SYS_dup3, with, fd, flags & FD_CLOEXEC ? O_CLOEXEC : 0);
    sys(SYS_close, with);
}

static void set_aside(int fd, void *owner) {
    struct mark mark = mark_of_device(fd);
    if (mark.owner != *(uint32_t *)owner) return;
    struct placeholder contents = {PLACEHOLDER_MAGIC, mark.owner, mark.id};
    int file = (int)sys(SYS_memfd_create, "ckptscope-shared", MEMFD_CLOSES_ON_EXEC);
    if (file < 0) return;
    some_are_aside = true;
    if (sys(SYS_write, file, &contents, sizeof contents) == sizeof contents)
        replace(fd, mark, file);
    else sys(SYS_close, file);
}

void descriptors_set_aside(uint32_t owner) { each_descriptor(set_aside, &owner); }

struct putting_back {
    int (*fetch)(struct mark mark);
    bool must_wait;
};

static void put_back(int fd, void *argument) {
    struct putting_back *task = argument;
    struct mark mark = mark_of_placeholder(fd);
    int fetched = mark.owner && !task->must_wait ? task->fetch(mark) : DESCRIPTOR_NEVER;
    if (fetched >= 0) replace(fd, mark, fetched);
    task->must_wait |= fetched == DESCRIPTOR_NOT_YET;
}

bool descriptors_put_back(int (*fetch)(struct mark mark)) {
    struct putting_back task = {fetch, false};
    if (!atomic_exchange(&some_are_aside, false)) return true;
    if (each_descriptor(put_back, &task) && !task.must_wait) return true;
    some_are_aside = true;
    return false;
}

static void count_one(int fd, void *count) { (void)fd, ++*(size_t *)count; }

size_t descriptors_spare(void) {
    struct rlimit limit;
    size_t used = 0;
    if (sys(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit) || !each_descriptor(count_one, &used))
        return 0;
    return limit.rlim_cur - smaller(used, limit.rlim_cur);
}
