#include "record/segment.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/settings.h"
#include "base/sys.h"
#include "base/text.h"

#define WINDOW (64 * GIB) /* address space only: the file grows into it */
#define MIN_WINDOW (64 * MIB)
#define GROWTH MIB
#define RETRY_NS (100 * MILLISECOND)

/* `users` counts the writers, and one more while the segment is open. */
enum { OPEN = 1u << 30, MAPPED = 1u << 29 };
static atomic_uint users;
static struct segment_header *header;
static size_t window;
static char path[PATH_ROOM + 64];
static struct stat identity;
static _Atomic uint64_t retry_at_ns;

static long allocate(long fd, size_t from, size_t to) {
    static char zeros[64 * KIB];
    struct rlimit limit = {0};
    /* Going past this limit raises SIGXFSZ, which would kill the program. */
    sys(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
    if (to > limit.rlim_cur) return -EFBIG;
    long result = sys(SYS_fallocate, fd, 0, from, to - from);
    if (result != -EOPNOTSUPP || limit.rlim_cur != RLIM_INFINITY) return result;
    /* The file is open for appending, so this cannot overwrite another thread's rows. */
    while (sys(SYS_lseek, fd, 0, SEEK_END) < (long)to)
        if ((result = sys(SYS_write, fd, zeros, sizeof zeros)) < 0) return result;
    return 0;
}

/* Touching a page without a disk block raises SIGBUS once the disk is full. We hold no descriptor
 * in between: a program may close ours and open its own file under that number. */
static bool reserve(size_t needed) {
    uint64_t reserved = header->reserved;
    if (needed <= reserved) return true;
    size_t goal = round_up(needed, GROWTH);
    if (goal > window || now_ns() < retry_at_ns) return false;
    struct stat found;
    long fd = sys(SYS_openat, AT_FDCWD, path, O_RDWR | O_APPEND | O_CLOEXEC | O_NOFOLLOW);
    bool grown = fd >= 0 && !sys(SYS_fstat, fd, &found) && found.st_ino == identity.st_ino &&
                 found.st_dev == identity.st_dev && !allocate(fd, reserved, goal);
    if (fd >= 0) sys(SYS_close, fd);
    if (!grown) retry_at_ns = now_ns() + RETRY_NS;
    /* One call for all the pages is several times cheaper than a fault for each. */
    else sys(SYS_madvise, (char *)header + reserved, goal - reserved, MADV_POPULATE_WRITE);
    while (grown && reserved < goal)
        if (atomic_compare_exchange_weak(&header->reserved, &reserved, goal)) break;
    return grown;
}

static long map_file(long fd) {
    long mapped = allocate(fd, 0, page_size());
    if (mapped || (mapped = sys(SYS_fstat, fd, &identity))) return mapped;
    for (window = WINDOW;; window /= 4) {
        mapped = sys(SYS_mmap, NULL, window, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        if (!failed(mapped) || window <= MIN_WINDOW) return mapped;
    }
}

int segment_create(const char *folder) {
    if (users) return EBUSY; /* a call that began in the last recording has not returned */
    struct text name = TEXT(path);
    long pid = sys(SYS_getpid);
    put(&name, folder);
    put(&name, "/");
    put_number(&name, (uint64_t)pid);
    put(&name, "-");
    put_number(&name, now_ns());
    put(&name, ".segment");
    long fd =
        sys(SYS_openat, AT_FDCWD, path, O_RDWR | O_APPEND | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return (int)-fd;
    long mapped = map_file(fd);
    sys(SYS_close, fd);
    if (failed(mapped)) return (int)-mapped;
    header = (struct segment_header *)mapped;
    sys(SYS_madvise, header, window, MADV_DONTDUMP);
    header->version = SEGMENT_VERSION;
    header->pid = (uint32_t)pid;
    header->tail = sizeof *header;
    header->reserved = page_size();
    memcpy(header->magic, SEGMENT_MAGIC, sizeof header->magic);
    retry_at_ns = 0;
    users = MAPPED;
    return 0;
}

void segment_publish(void) { users = MAPPED | OPEN | 1; }

bool segment_enter(void) {
    unsigned seen = atomic_load_explicit(&users, memory_order_relaxed);
    while (seen & OPEN)
        if (atomic_compare_exchange_weak(&users, &seen, seen + 1)) return true;
    return false;
}

void segment_leave(void) {
    if (!(users & MAPPED) || --users != MAPPED) return;
    sys(SYS_munmap, header, window);
    users = 0;
}

void segment_close(void) {
    if (atomic_fetch_and(&users, ~(unsigned)OPEN) & OPEN) segment_leave();
}

/* The mapping stays: a signal handler may have forked in the middle of a row.
 * A child that goes on to use the GPU gets a segment of its own. */
void segment_forget(void) { users = 0; }

/* A row is claimed by storing its size, so a kill never leaves a hole of unknown length. */
struct row *segment_append(size_t room) {
    uint32_t size = (uint32_t)(sizeof(struct row) + room);
    for (;;) {
        uint64_t tail = header->tail;
        if (!reserve(tail + size)) {
            header->dropped++;
            return NULL;
        }
        struct row *row = (struct row *)((char *)header + tail);
        uint32_t found = 0;
        bool claimed = atomic_compare_exchange_strong(&row->size, &found, size);
        atomic_compare_exchange_strong(&header->tail, &tail, tail + (claimed ? size : found));
        if (claimed) {
            row->pid = header->pid;
            return row;
        }
    }
}
