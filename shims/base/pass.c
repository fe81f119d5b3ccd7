#include "base/pass.h"

#include <errno.h>
#include <sys/mman.h>

#include "base/workers.h"

/* Whole huge pages, and short enough that the program's own mmap calls get the lock in between. */
#define MAX_PIECE (16 * MIB)
/* Dropping less than this is not worth breaking up a huge page. */
#define MIN_HOLE (64 * KIB)
#define PATIENCE_NS (2 * SECOND)

static struct workers workers;
static struct {
    enum pass_job job;
    char *base;
    size_t length, piece, pieces;
    struct copier copier;
    uint64_t began_ns;
    atomic_size_t taken, done;
    atomic_bool busy;
    _Atomic uint64_t duration_ns;
} pass;

static void fault(char *start, size_t length) {
    /* Other errors are ignored, as MAP_POPULATE ignores them: the copy faults what is left. */
    if (sys(SYS_madvise, start, length, MADV_POPULATE_WRITE) != -EINVAL) return;
    for (size_t at = 0; at < length; at += 4 * KIB) /* before Linux 5.14 */
        __atomic_fetch_or((volatile char *)(start + at), 0, __ATOMIC_RELAXED);
}

static void drop(char *start, size_t length) {
    /* Part of a huge page is only freed once that is split, which MADV_COLD does at once. */
    if ((uintptr_t)start % HUGE_PAGE) sys(SYS_madvise, start, page_size(), MADV_COLD);
    if ((uintptr_t)(start + length) % HUGE_PAGE)
        sys(SYS_madvise, start + length - page_size(), page_size(), MADV_COLD);
    sys(SYS_madvise, start, length, MADV_DONTNEED);
}

static void trim(char *start, size_t length) {
    size_t page = page_size();
    for (size_t at = 0; at < length; at += page) {
        size_t hole = at;
        while (at < length && pages_are_zero(start + at, page)) at += page;
        if (at - hole >= MIN_HOLE) drop(start + hole, at - hole);
    }
}

static void do_piece(char *start, size_t length) {
    switch (pass.job) {
    case PASS_FAULT:
        fault(start, length);
        break;
    case PASS_SPARE:
        fault(start, length);
        sys(SYS_madvise, start, length, MADV_FREE);
        break;
    case PASS_READ:
        sys(SYS_madvise, start, length, MADV_POPULATE_READ);
        break;
    case PASS_CLEAR:
        copier_zero(&pass.copier, start, length);
        sys(SYS_madvise, start, length, MADV_FREE);
        break;
    case PASS_TRIM:
        trim(start, length);
        break;
    case PASS_UNMAP:
        sys(SYS_madvise, start, length, MADV_DONTNEED);
        break;
    }
}

static void work(unsigned index) {
    (void)index;
    for (size_t piece; (piece = pass.taken++) < pass.pieces;) {
        size_t at = piece * pass.piece;
        do_piece(pass.base + at, smaller(pass.piece, pass.length - at));
        if (++pass.done < pass.pieces) continue;
        if (pass.job == PASS_UNMAP) sys(SYS_munmap, pass.base, pass.length);
        pass.duration_ns = now_ns() - pass.began_ns;
        pass.busy = false;
    }
}

/* Starts `count` threads on the job and returns. */
static void pass_start(enum pass_job job, char *base, size_t length, struct copier copier,
                       unsigned count) {
    pass.job = job;
    pass.base = base;
    pass.length = length;
    pass.piece = smaller(MAX_PIECE, round_up(length / 128 + 1, HUGE_PAGE));
    pass.pieces = round_up(length, pass.piece) / pass.piece;
    pass.copier = copier;
    pass.began_ns = now_ns();
    pass.taken = pass.done = 0;
    pass.busy = pass.pieces > 0;
    workers_start(&workers, (unsigned)smaller(count, pass.pieces), work);
    if (count && !workers.count) work(0);
}

/* Helps, as one of `threads`, until the job is done and its threads are gone. Returns false if
 * they make no progress for `patience_ns`: somebody froze them. */
static bool pass_finish(unsigned threads, uint64_t patience_ns) {
    size_t taken = pass.taken;
    if (pass.busy && taken < pass.pieces) {
        workers_start(&workers, (unsigned)smaller(threads, pass.pieces - taken) - 1, work);
        work(0);
    }
    for (size_t done = pass.done; !workers_join(&workers, patience_ns); done = pass.done)
        if (pass.done == done) return false;
    return true;
}

void pass_in_background(enum pass_job job, char *base, size_t length,
                        const struct resources *resources) {
    pass_start(job, base, length, resources->copier, (resources->threads + 3) / 4);
}

bool pass_settle(const struct resources *resources) {
    return pass_finish(resources->threads, PATIENCE_NS);
}

void pass_now(enum pass_job job, char *base, size_t length, unsigned threads) {
    if (!pass_finish(threads, PATIENCE_NS)) return;
    pass_start(job, base, length, (struct copier){0}, 0);
    pass_finish(threads, UINT64_MAX);
}

bool pass_busy(void) { return pass.busy; }
uint64_t pass_duration_ns(void) { return pass.duration_ns; }

void pass_forget(void) {
    workers.count = 0;
    pass.busy = false;
}
