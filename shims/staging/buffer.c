#include "staging/buffer.h"

#include <stdatomic.h>

#include "base/machine.h"
#include "base/pass.h"
#include "base/settings.h"
#include "staging/backings.h"
#include "staging/sparse.h"
#include "staging/spill.h"

static struct {
    _Atomic(char *) live_base; /* the buffer that the driver holds */
    atomic_size_t live_length;
    bool live_can_be_kept;
    struct range retired; /* given back by the driver in this phase */
    struct range kept;    /* all zeros once the pass is done */
} buffers;

static size_t whole_pages(size_t length) { return round_up(length, page_size()); }

struct range staging_live(void) { return (struct range){buffers.live_base, buffers.live_length}; }
size_t staging_kept(void) { return buffers.kept.length; }

void staging_adopt(char *base, size_t length) {
    backings_forget(); /* in case the last buffer was unmapped behind our back */
    buffers.live_can_be_kept = false;
    buffers.live_length = length;
    buffers.live_base = base;
}

void staging_surrender(size_t length) {
    spill_take_back(buffers.live_base + length, whole_pages(buffers.live_length) - length);
    backings_forget();
    buffers.live_can_be_kept = false;
}

void staging_drop_kept(const struct resources *resources) {
    if (!buffers.kept.base || !pass_settle(resources)) return;
    pass_now(PASS_UNMAP, buffers.kept.base, buffers.kept.length, resources->threads);
    buffers.kept = (struct range){0};
}

/* The kept buffer at a new length, or NULL. It must be part of forks again: it is an image now. */
static char *reuse_kept(size_t length) {
    char *base = buffers.kept.base;
    if (!base || sys(SYS_madvise, base, buffers.kept.length, MADV_DOFORK)) return NULL;
    if (length < buffers.kept.length) sys(SYS_munmap, base + length, buffers.kept.length - length);
    if (length > buffers.kept.length && !(base = grow_huge(base, buffers.kept.length, length)))
        return NULL;
    buffers.kept = (struct range){0};
    return base;
}

static const char *const NO_ROOM = "there is not enough free host memory for the staging buffer";
static const char *const NO_MAP = "the staging buffer could not be mapped";
static const char *const FROZEN = "the threads that were releasing the last buffer are frozen";

/* A cgroup limit is met by the OOM killer, not by an error. The kept buffer earns no credit: its
 * pages are lazily freed, so the kernel counts them as available already. */
static bool fits(size_t length) { return length <= memory_headroom(""); }

static bool must_spill(size_t length) { return settings.max_ram && length > settings.max_ram; }

static char *kept_or_new(size_t length, const struct resources *resources, bool *reused) {
    char *base = reuse_kept(length);
    *reused = base != NULL;
    staging_drop_kept(resources);
    return base ? base : map_huge(length);
}

/* Returns NULL, or why nothing was mapped. */
static const char *map_spilling(size_t length, const struct resources *resources, char **base) {
    size_t in_ram = fits(settings.max_ram) ? spill_ram_share() : 0;
    if (resources->traced) return "the process is under ptrace, and CRIU cannot save a spill file";
    if (!(*base = map_huge(length))) return NO_MAP;
    staging_adopt(*base, length);
    const char *why = spill_map(*base + in_ram, length - in_ram);
    if (why) {
        sys(SYS_munmap, *base, length);
        buffers.live_base = *base = NULL;
    }
    return why;
}

struct mapped staging_map(size_t length, const struct resources *resources) {
    size_t pages = whole_pages(length);
    struct mapped mapped = {0};
    if (!pass_settle(resources)) return (struct mapped){.why_not = FROZEN};
    if (settings.skip_zeros || must_spill(pages)) staging_drop_kept(resources);
    if (must_spill(pages)) mapped.why_not_spill = map_spilling(pages, resources, &mapped.base);
    if (!mapped.base) {
        /* A sparse buffer takes no more than the driver's would, and may well fit. */
        if (!settings.skip_zeros && !fits(pages)) mapped.why_not = NO_ROOM;
        else if (!(mapped.base = kept_or_new(pages, resources, &mapped.reused)))
            mapped.why_not = NO_MAP;
        if (mapped.why_not) return mapped;
        staging_adopt(mapped.base, length);
    }
    buffers.live_length = length;
    struct range in_ram = {mapped.base, pages - spill_bytes()};
    if (settings.skip_zeros) {
        sparse_begin(in_ram);
    } else {
        pass_now(PASS_FAULT, in_ram.base, in_ram.length, resources->threads);
        buffers.live_can_be_kept = !spill_bytes() && !must_spill(pages);
    }
    return mapped;
}

struct answer staging_prepare(size_t length, const struct resources *resources) {
    size_t pages = whole_pages(length);
    bool reused;
    if (buffers.live_base) return FAILURE(CODE_WRONG_STATE, "it is checkpointed");
    if (resources->traced)
        return FAILURE(CODE_UNABLE, "it is under ptrace, and CRIU would save the spare buffer");
    if (settings.skip_zeros || must_spill(pages))
        return FAILURE(CODE_UNABLE, "it is set to save memory instead");
    if (!pass_settle(resources)) return FAILURE(CODE_UNABLE, FROZEN);
    if (pages < length || !fits(pages)) return FAILURE(CODE_NO_ROOM, NO_ROOM);
    char *base = kept_or_new(pages, resources, &reused);
    if (!base) return FAILURE(CODE_NO_ROOM, NO_MAP);
    buffers.kept = (struct range){base, pages};
    sys(SYS_madvise, base, pages, MADV_DONTFORK);
    pass_in_background(PASS_SPARE, base, pages, resources);
    return DONE;
}

bool staging_retire(const struct resources *resources) {
    if (buffers.retired.base || !pass_settle(resources)) return false;
    backings_forget();
    buffers.retired =
        (struct range){atomic_exchange(&buffers.live_base, NULL), whole_pages(buffers.live_length)};
    if (buffers.retired.base)
        sys(SYS_madvise, buffers.retired.base, buffers.retired.length, MADV_DONTFORK);
    return buffers.retired.base != NULL;
}

void staging_end_phase(const struct resources *resources) {
    struct range range = buffers.retired;
    if (buffers.live_base) backings_settle(resources);
    else backings_forget();
    if (!range.base) return;
    buffers.retired = (struct range){0};
    /* CRIU needs the same threads after a phase as before, and would save a spare buffer. */
    if (resources->traced) {
        pass_now(PASS_UNMAP, range.base, range.length, resources->threads);
        return;
    }
    /* The driver expects zeros where it does not write, and we cannot see all of its writes. So
     * a kept buffer is cleared now, beside the running program, on a share of the cores. */
    bool keep = settings.keep && buffers.live_can_be_kept && !buffers.kept.base &&
                !sys(SYS_mprotect, range.base, range.length, PROT_READ | PROT_WRITE);
    if (keep) buffers.kept = range;
    pass_in_background(keep ? PASS_CLEAR : PASS_UNMAP, range.base, range.length, resources);
}

void staging_note_unmap(const char *base, size_t length) {
    char *live = buffers.live_base;
    if (live && (uintptr_t)base < (uintptr_t)live + buffers.live_length &&
        (uintptr_t)live < (uintptr_t)base + length)
        atomic_compare_exchange_strong(&buffers.live_base, &live, NULL);
}

void staging_forget(void) {
    buffers.live_base = NULL;
    buffers.retired = buffers.kept = (struct range){0};
    pass_forget();
    backings_forget();
}
