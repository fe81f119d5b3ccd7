#include "record/segment.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/settings.h"
#include "base/sys.h"
#include "base/text.h"

#define GROWTH MIB
#define FIRST_VIEW (2 * MIB)
#define RETRY_NS (100 * MILLISECOND)

enum { VIEWS = 16 }; /* the last is 64 GiB long */
enum { OPEN = 1u << 30, MAPPED = 1u << 29 };

static struct {
    /* Those two flags, and a count of the writers with one more while the segment is open. */
    atomic_uint users;
    /* Mappings of the file from its start, each twice as long as the one before and made once the
     * file has outgrown that one. Other threads may be writing, so none can be moved or dropped.
     * So the address space that we take follows what was recorded, which `ulimit -v` needs. */
    _Atomic(char *) views[VIEWS];
    struct segment_header *header; /* in the first view */
    char path[PATH_ROOM + 64];
    struct stat identity;
    _Atomic uint64_t retry_at_ns; /* after the file could not grow */
} segment;

static size_t view_length(unsigned view) { return FIRST_VIEW << view; }

/* The shortest view that reaches this far, or VIEWS. */
static unsigned view_for(size_t end) {
    unsigned view = 0;
    while (view < VIEWS && view_length(view) < end) view++;
    return view;
}

/* Returns 0 or -errno. */
static long map_views(long fd, size_t end) {
    for (unsigned view = 0; view <= view_for(end); view++) {
        if (segment.views[view]) continue;
        size_t length = view_length(view);
        long mapped = sys(SYS_mmap, NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        if (failed(mapped)) return mapped;
        sys(SYS_madvise, mapped, length, MADV_DONTDUMP);
        char *none = NULL;
        if (!atomic_compare_exchange_strong(&segment.views[view], &none, (char *)mapped))
            sys(SYS_munmap, mapped, length);
    }
    return 0;
}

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
    struct segment_header *header = segment.header;
    uint64_t reserved = header->reserved;
    if (needed <= reserved) return true;
    size_t goal = round_up(needed, GROWTH);
    if (view_for(goal) == VIEWS || now_ns() < segment.retry_at_ns) return false;
    struct stat found;
    long fd = sys(SYS_openat, AT_FDCWD, segment.path, O_RDWR | O_APPEND | O_CLOEXEC | O_NOFOLLOW);
    bool grown = fd >= 0 && !sys(SYS_fstat, fd, &found) &&
                 found.st_ino == segment.identity.st_ino &&
                 found.st_dev == segment.identity.st_dev && !map_views(fd, goal) &&
                 !allocate(fd, reserved, goal);
    if (fd >= 0) sys(SYS_close, fd);
    if (!grown) segment.retry_at_ns = now_ns() + RETRY_NS;
    /* One call for all the pages is several times cheaper than a fault for each. */
    else
        sys(SYS_madvise, segment.views[view_for(goal)] + reserved, goal - reserved,
            MADV_POPULATE_WRITE);
    while (grown && reserved < goal)
        if (atomic_compare_exchange_weak(&header->reserved, &reserved, goal)) break;
    return grown;
}

/* Returns 0 or -errno. The views of a parent's segment stay mapped, but are ours no longer. */
static long map_file(long fd) {
    long result = allocate(fd, 0, page_size());
    if (result || (result = sys(SYS_fstat, fd, &segment.identity))) return result;
    for (unsigned view = 0; view < VIEWS; view++) segment.views[view] = NULL;
    return map_views(fd, page_size());
}

int segment_create(const char *folder) {
    if (segment.users) return EBUSY; /* a call that began in the last recording has not returned */
    struct text name = TEXT(segment.path);
    long pid = sys(SYS_getpid);
    put(&name, folder);
    put(&name, "/");
    put_number(&name, (uint64_t)pid);
    put(&name, "-");
    put_number(&name, now_ns());
    put(&name, ".segment");
    long fd = sys(SYS_openat, AT_FDCWD, segment.path,
                  O_RDWR | O_APPEND | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return (int)-fd;
    long result = map_file(fd);
    sys(SYS_close, fd);
    if (result) return (int)-result;
    struct segment_header *header = segment.header = (struct segment_header *)segment.views[0];
    header->version = SEGMENT_VERSION;
    header->pid = (uint32_t)pid;
    header->tail = sizeof *header;
    header->reserved = page_size();
    memcpy(header->magic, SEGMENT_MAGIC, sizeof header->magic);
    segment.retry_at_ns = 0;
    segment.users = MAPPED;
    return 0;
}

void segment_publish(void) { segment.users = MAPPED | OPEN | 1; }

bool segment_enter(void) {
    unsigned seen = atomic_load_explicit(&segment.users, memory_order_relaxed);
    while (seen & OPEN)
        if (atomic_compare_exchange_weak(&segment.users, &seen, seen + 1)) return true;
    return false;
}

void segment_leave(void) {
    if (!(segment.users & MAPPED) || --segment.users != MAPPED) return;
    for (unsigned view = 0; view < VIEWS && segment.views[view]; view++)
        sys(SYS_munmap, segment.views[view], view_length(view));
    segment.users = 0;
}

void segment_close(void) {
    if (atomic_fetch_and(&segment.users, ~(unsigned)OPEN) & OPEN) segment_leave();
}

/* The views stay: a signal handler may have forked in the middle of a row.
 * A child that goes on to use the GPU gets a segment of its own. */
void segment_forget(void) { segment.users = 0; }

/* A row is reserved by storing its size, so a kill never leaves a hole of unknown length. */
struct row *segment_append(size_t room) {
    struct segment_header *header = segment.header;
    uint32_t size = (uint32_t)(sizeof(struct row) + room);
    for (;;) {
        uint64_t tail = header->tail;
        if (!reserve(tail + size)) {
            header->dropped++;
            return NULL;
        }
        struct row *row = (struct row *)(segment.views[view_for(tail + size)] + tail);
        uint32_t found = 0;
        bool reserved = atomic_compare_exchange_strong(&row->size, &found, size);
        atomic_compare_exchange_strong(&header->tail, &tail, tail + (reserved ? size : found));
        if (reserved) {
            row->pid = header->pid;
            return row;
        }
    }
}
