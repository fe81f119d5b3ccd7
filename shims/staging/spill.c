#include "staging/spill.h"

#include <linux/futex.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/settings.h"
#include "base/sys.h"
#include "base/workers.h"

/* The window is this many blocks. Each frame holds one, and has a thread that does its I/O. */
enum { FRAMES = 16, NOTHING = -1, QUIT = -2 };

static struct frame {
    _Alignas(64) atomic_int wanted;
    atomic_int held;
} frames[FRAMES];

static struct workers workers;
static struct {
    char *base;
    size_t length, block;
    long fd;
    struct stat identity;
    bool paging, writing;
    int current;
    atomic_bool disk_failed;
} spill;

static size_t block_bytes(void) {
    return smaller(16 * MIB, round_up(settings.max_ram / (8 * FRAMES), 2 * MIB));
}

size_t spill_ram_share(void) {
    size_t window = (FRAMES + 8) * block_bytes(); /* the kernel reads a little beyond each block */
    return (settings.max_ram - smaller(window, settings.max_ram)) / (2 * MIB) * (2 * MIB);
}

size_t spill_bytes(void) { return spill.length; }

static const char *reserve(long fd, size_t length) {
    struct statfs where;
    struct rlimit limit = {0};
    if (sys(SYS_fstatfs, fd, &where) || where.f_type == TMPFS_MAGIC ||
        (uint32_t)where.f_type == RAMFS_MAGIC)
        return "the spill folder is itself in memory";
    sys(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
    if (length > limit.rlim_cur) return "the spill file would pass the file size limit";
    /* Looking first keeps a failing attempt from filling the disk under other programs. */
    if (length / larger((size_t)where.f_bsize, 1) > where.f_bavail ||
        sys(SYS_fallocate, fd, 0, 0, length) || sys(SYS_fstat, fd, &spill.identity))
        return "space for the spill file could not be reserved";
    return NULL;
}

const char *spill_map(char *base, size_t length) {
    long fd =
        sys(SYS_openat, AT_FDCWD, settings.spill, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (fd < 0) return "no file could be made in the spill folder";
    const char *why = reserve(fd, length);
    if (!why &&
        failed(sys(SYS_mmap, base, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0)))
        why = "the spill file could not be mapped";
    if (why) {
        sys(SYS_close, fd);
        return why;
    }
    sys(SYS_madvise, base, length, MADV_HUGEPAGE); /* reads 2 MiB at a time, into large folios */
    spill.base = base;
    spill.length = length;
    spill.block = block_bytes();
    spill.fd = fd;
    spill.disk_failed = false;
    return NULL;
}

/* The program may have closed our descriptor, and opened a file of its own under that number. */
static bool file_is_ours(void) {
    struct stat now;
    return spill.length && !sys(SYS_fstat, spill.fd, &now) && now.st_dev == spill.identity.st_dev &&
           now.st_ino == spill.identity.st_ino;
}

/* The kernel calls a page clean even if writing it failed, and may then drop it. */
static void rescue(char *start, size_t length) {
    long copy =
        sys(SYS_mmap, NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (failed(copy)) return;
    memcpy((void *)copy, start, length);
    sys(SYS_mremap, copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, start);
}

static bool write_out(size_t offset, size_t length) {
    enum { WAIT_WRITE_WAIT = 7 };
    return !sys(SYS_sync_file_range, spill.fd, offset, length, WAIT_WRITE_WAIT);
}

static void evict(int block) {
    size_t offset = (size_t)block * spill.block,
           length = smaller(spill.block, spill.length - offset);
    if (spill.writing && !write_out(offset, length)) spill.disk_failed = true;
    if (spill.disk_failed) { /* this block may be anonymous memory by now: dropping it loses it */
        if (spill.writing) rescue(spill.base + offset, length);
        return;
    }
    sys(SYS_madvise, spill.base + offset, length, MADV_DONTNEED);
    sys(SYS_fadvise64, spill.fd, offset, length, POSIX_FADV_DONTNEED);
}

static void load(int block) {
    size_t offset = (size_t)block * spill.block;
    sys(SYS_madvise, spill.base + offset, smaller(spill.block, spill.length - offset),
        spill.writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
}

static void turn(struct frame *frame, int wanted) {
    /* While it is NOTHING, the service thread keeps away from the block. */
    int held = atomic_exchange(&frame->held, NOTHING);
    if (held >= 0 && frame->wanted != held) evict(held);
    if (wanted >= 0) load(wanted);
    frame->held = wanted;
    sys(SYS_futex, &frame->held, FUTEX_WAKE_PRIVATE, 1);
}

static void work(unsigned index) {
    struct frame *frame = &frames[index];
    while (frame->held != QUIT) {
        int wanted = frame->wanted;
        if (wanted != frame->held) turn(frame, wanted);
        else sys(SYS_futex, &frame->wanted, FUTEX_WAIT_PRIVATE, wanted);
    }
}

static void ask_for(unsigned index, int block) {
    if (atomic_exchange(&frames[index].wanted, block) == block) return;
    if (index < workers.count) sys(SYS_futex, &frames[index].wanted, FUTEX_WAKE_PRIVATE, 1);
    else turn(&frames[index], block); /* its thread could not be started */
}

static void start_paging(bool writing) {
    for (unsigned i = 0; i < FRAMES; i++) frames[i].wanted = frames[i].held = NOTHING;
    spill.paging = true;
    spill.writing = writing;
    spill.current = NOTHING;
    workers_start(&workers, FRAMES, work);
}

static void move_window(int first) {
    int blocks = (int)(round_up(spill.length, spill.block) / spill.block);
    for (int block = first; block < first + FRAMES; block++)
        ask_for((unsigned)block % FRAMES, block < blocks ? block : NOTHING);
    struct frame *frame = &frames[first % FRAMES];
    for (int held; (held = frame->held) != first;)
        sys(SYS_futex, &frame->held, FUTEX_WAIT_PRIVATE, held);
    spill.current = first;
}

static size_t page_in(const struct access *access) {
    const char *address = access->address;
    size_t length = access->length;
    if (!spill.length) return length;
    if (address < spill.base) return smaller(length, (size_t)(spill.base - address));
    if (!spill.paging && !file_is_ours()) return length;
    if (!spill.paging) start_paging(access->writing);
    size_t offset = (size_t)(address - spill.base);
    if ((int)(offset / spill.block) != spill.current) move_window((int)(offset / spill.block));
    return smaller(length, spill.block - offset % spill.block);
}

static void end_paging(void) {
    if (!spill.paging) return;
    for (unsigned i = 0; i < FRAMES; i++) ask_for(i, QUIT);
    workers_join(&workers, UINT64_MAX);
    sys(SYS_fadvise64, spill.fd, 0, 0, POSIX_FADV_DONTNEED);
    spill.paging = false;
}

/* The file has no name, so it goes with its descriptor and its mapping. */
static void forget(void) {
    if (file_is_ours()) sys(SYS_close, spill.fd);
    spill.length = 0;
    spill.paging = false;
    workers.count = 0;
}

const struct backing spill_backing = {page_in, end_paging, NULL, forget};
