#include "staging/spill.h"

#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/futex.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/machine.h"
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

/* A nameless file in the spill folder. */
struct spill_file {
    size_t length; /* all of it has disk blocks; 0: there is no file */
    long fd;
    struct stat identity;
    bool overlay;
};

static struct {
    struct spill_file reserved; /* made ahead of a checkpoint, and not mapped yet */
    struct spill_file file;     /* mapped at `base` */
    char *base;
    size_t block;
    long owner; /* the pid that mapped it */
    bool paging, writing;
    int current; /* the first block of the window */
    atomic_bool disk_failed;
} spill;

static size_t block_bytes(void) {
    return smaller(16 * MIB, round_up(settings.max_ram / (8 * FRAMES), 2 * MIB));
}

size_t spill_ram_share(void) {
    size_t window = (FRAMES + 8) * block_bytes(); /* the kernel reads a little beyond each block */
    return (settings.max_ram - smaller(window, settings.max_ram)) / (2 * MIB) * (2 * MIB);
}

size_t spill_bytes(void) { return spill.file.length; }

/* The program may have closed our descriptor, and opened a file of its own under that number. */
static bool is_ours(const struct spill_file *file) {
    struct stat now;
    return file->length && !sys(SYS_fstat, file->fd, &now) && now.st_dev == file->identity.st_dev &&
           now.st_ino == file->identity.st_ino;
}

/* The file has no name, so it goes with its descriptor and its mapping. */
static void close_file(struct spill_file *file) {
    if (is_ours(file)) sys(SYS_close, file->fd);
    file->length = 0;
}

/* The flags of the first extent in a range, or -errno. This reaches the file under an overlay. */
static long extent_flags(long fd, size_t offset, size_t length, uint32_t flags) {
    _Alignas(struct fiemap) char room[sizeof(struct fiemap) + sizeof(struct fiemap_extent)] = {0};
    struct fiemap *map = (struct fiemap *)room;
    map->fm_start = offset, map->fm_length = length;
    map->fm_flags = flags, map->fm_extent_count = 1;
    long result = sys(SYS_ioctl, fd, FS_IOC_FIEMAP, map);
    return result ? result : (long)map->fm_extents->fe_flags;
}

static const char *set_length(struct spill_file *file, size_t length) {
    struct statfs where;
    struct rlimit limit = {0};
    if (sys(SYS_fstatfs, file->fd, &where) || where.f_type == TMPFS_MAGIC ||
        (uint32_t)where.f_type == RAMFS_MAGIC)
        return "the spill folder is itself in memory";
    file->overlay = where.f_type == OVERLAYFS_SUPER_MAGIC;
    if (file->overlay && extent_flags(file->fd, 0, 1, 0) < 0)
        return "the spill folder is an overlay that has no disk blocks, so it may be in memory";
    sys(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
    if (length > limit.rlim_cur) return "the spill file would pass the file size limit";
    size_t more = length - smaller(length, file->length);
    /* Looking first keeps a failing attempt from filling the disk under other programs. */
    if (more / larger((size_t)where.f_bsize, 1) > where.f_bavail ||
        (more ? sys(SYS_fallocate, file->fd, 0, 0, length)
              : sys(SYS_ftruncate, file->fd, length)) ||
        sys(SYS_fstat, file->fd, &file->identity))
        return "space for the spill file could not be reserved";
    file->length = length;
    return NULL;
}

static const char *reserve(size_t length) {
    struct spill_file *file = &spill.reserved;
    if (!is_ours(file)) {
        *file = (struct spill_file){.fd = sys(SYS_openat, AT_FDCWD, settings.spill,
                                              O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600)};
        if (file->fd < 0) return "no file could be made in the spill folder";
    }
    const char *why = set_length(file, length);
    if (why) {
        sys(SYS_close, file->fd);
        file->length = 0;
    }
    return why;
}

const char *spill_reserve(size_t image) {
    spill_unreserve();
    if (!settings.max_ram || image <= settings.max_ram) return NULL;
    if (under_ptrace()) return "the process is under ptrace, and CRIU cannot save a spill file";
    return reserve(image - (settings.max_ram <= memory_headroom("") ? spill_ram_share() : 0));
}

void spill_unreserve(void) { close_file(&spill.reserved); }

const char *spill_map(char *base, size_t length) {
    const char *why = reserve(length);
    if (why) return why;
    if (failed(sys(SYS_mmap, base, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                   spill.reserved.fd, 0))) {
        spill_unreserve();
        return "the spill file could not be mapped";
    }
    sys(SYS_madvise, base, length, MADV_HUGEPAGE); /* reads 2 MiB at a time, into large folios */
    spill.file = spill.reserved;
    spill.reserved.length = 0;
    spill.base = base;
    spill.block = block_bytes();
    spill.owner = sys(SYS_getpid);
    spill.disk_failed = false;
    return NULL;
}

/* The kernel calls a page clean even if writing it failed, and may then drop it. */
static void rescue(char *start, size_t length) {
    long copy =
        sys(SYS_mmap, NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (failed(copy)) return;
    memcpy((void *)copy, start, length);
    sys(SYS_mremap, copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, start);
}

void spill_take_back(char *start, size_t length) {
    if (spill.file.length && length) rescue(start, length);
}

static bool write_out(size_t offset, size_t length) {
    enum { WAIT_WRITE_WAIT = 7 };
    long fd = spill.file.fd;
    if (!spill.file.overlay) return !sys(SYS_sync_file_range, fd, offset, length, WAIT_WRITE_WAIT);
    /* That call does not reach the file under an overlay. This one does, unless the mount is
     * volatile; the blocks then stay unwritten, and only the whole file can be written out. */
    if (sys(SYS_msync, spill.base + offset, length, MS_SYNC)) return false;
    long flags = extent_flags(fd, offset, length, 0);
    if (flags > 0 && flags & (FIEMAP_EXTENT_UNWRITTEN | FIEMAP_EXTENT_DELALLOC))
        flags = extent_flags(fd, offset, length, FIEMAP_FLAG_SYNC);
    return flags >= 0;
}

static void evict(int block) {
    size_t offset = (size_t)block * spill.block,
           length = smaller(spill.block, spill.file.length - offset);
    if (spill.writing && !write_out(offset, length)) spill.disk_failed = true;
    if (spill.disk_failed) { /* this block may be anonymous memory by now: dropping it loses it */
        if (spill.writing) rescue(spill.base + offset, length);
        return;
    }
    sys(SYS_madvise, spill.base + offset, length, MADV_DONTNEED);
    sys(SYS_fadvise64, spill.file.fd, offset, length, POSIX_FADV_DONTNEED);
}

static void load(int block) {
    size_t offset = (size_t)block * spill.block;
    sys(SYS_madvise, spill.base + offset, smaller(spill.block, spill.file.length - offset),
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
    int blocks = (int)(round_up(spill.file.length, spill.block) / spill.block);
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
    if (!spill.file.length) return length;
    if (address < spill.base) return smaller(length, (size_t)(spill.base - address));
    if (!spill.paging && !is_ours(&spill.file)) return length;
    if (!spill.paging) start_paging(access->writing);
    size_t offset = (size_t)(address - spill.base);
    if ((int)(offset / spill.block) != spill.current) move_window((int)(offset / spill.block));
    return smaller(length, spill.block - offset % spill.block);
}

static void end_paging(void) {
    if (!spill.paging) return;
    for (unsigned i = 0; i < FRAMES; i++) ask_for(i, QUIT);
    workers_join(&workers, UINT64_MAX);
    sys(SYS_fadvise64, spill.file.fd, 0, 0, POSIX_FADV_DONTNEED);
    spill.paging = false;
}

static void forget(void) {
    /* A forked child has no use for the image, and its mapping would keep the file on the disk. */
    if (spill.file.length && spill.owner != sys(SYS_getpid) && is_ours(&spill.file))
        sys(SYS_mmap, spill.base, spill.file.length, PROT_NONE,
            MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    close_file(&spill.file);
    spill.paging = false;
    workers.count = 0;
}

const struct backing spill_backing = {page_in, end_paging, NULL, forget};
