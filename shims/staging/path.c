#include "staging/path.h"

#include <errno.h>

#include "base/pass.h"
#include "base/settings.h"
#include "record/recorder.h"
#include "staging/backings.h"
#include "staging/buffer.h"
#include "staging/pool.h"
#include "staging/spill.h"
#include "staging/transfer.h"

enum { STAGING_FLAGS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE };
/* A context alone takes hundreds of MiB, so a small map is something else. */
#define MIN_STAGING (2 * MIB)

/* What became of a checkpoint or a restore. */
struct outcome {
    const char *name; /* NULL if there was none */
    uint32_t result;
    uint64_t copied, accelerated, spilled;
    unsigned threads;
    bool reused;
    const char *copy;
    const char *why_not; /* set if the accelerator stood aside */
    const char *why_not_spill;
};

static struct {
    bool hooked;
    const struct step *step; /* the checkpoint or restore that the driver is in, or NULL */
    bool may_map;
    struct outcome current, checkpoint, restore;
    const char *last;
} path;

void staging_set_hooked(bool hooked) { path.hooked = hooked; }

static const char *reason_to_stand_aside(void) {
    if (settings_invalid()) return "a CKPTSCOPE_ variable has an invalid value";
    if (!settings.fast) return "the accelerator is switched off";
    if (!path.hooked) return "this libcuda does not import the functions that we replace";
    return NULL;
}

static void end_copying(void) {
    pool_close();
    backings_end_copying();
}

static void before(struct step *step) {
    /* CRIU locks first and freezes next: it must not find our background threads. */
    if (step->action == ACTION_LOCK) pass_settle(&step->resources);
    if (step->action != ACTION_CHECKPOINT && step->action != ACTION_RESTORE) return;
    path.step = step;
    path.may_map = step->action == ACTION_CHECKPOINT;
    path.current =
        (struct outcome){.why_not = reason_to_stand_aside(), .copy = step->resources.copier.name};
    pool_open(step->resources.copier, step->resources.copy_threads);
}

static const char *reason_for_no_copies(uint32_t result) {
    if (!path.current.copied)
        return result ? "the driver failed before it copied anything"
                      : "the driver used no staging buffer that we recognise";
    return strcmp(settings.copy, "driver") ? "the driver's copies were too small to split"
                                           : "the driver's own copy was asked for";
}

static void after(struct step *step) {
    struct outcome *current = &path.current;
    if (!path.step) return;
    path.step = NULL;
    end_copying();
    staging_end_phase(&step->resources);
    if (step->result == RESULT_WRONG_STATE) return;
    bool checkpoint = step->action == ACTION_CHECKPOINT;
    path.last = current->name = checkpoint ? "checkpoint" : "restore";
    current->result = step->result;
    if (!current->why_not && !current->accelerated)
        current->why_not = reason_for_no_copies(step->result);
    *(checkpoint ? &path.checkpoint : &path.restore) = *current;
}

void *staging_mmap(void *addr, size_t length, int prot, int flags, int fd, off_t offset,
                   unsigned *marks) {
    /* A buffer has one owner: a second live map is left to the driver. */
    if (addr || length < MIN_STAGING || length > PTRDIFF_MAX || prot != (PROT_READ | PROT_WRITE) ||
        flags != STAGING_FLAGS || !path.step || !path.may_map || staging_live().base)
        return mmap(addr, length, prot, flags, fd, offset);

    int saved = errno;
    struct outcome *current = &path.current;
    struct mapped mapped = {.why_not = current->why_not};
    if (!mapped.why_not) mapped = staging_map(length, &path.step->resources);
    char *base = mapped.base;
    current->why_not = mapped.why_not;
    current->why_not_spill = mapped.why_not_spill;
    current->reused = mapped.reused;
    current->spilled = base ? spill_bytes() : 0;
    if (!base) staging_drop_kept(&path.step->resources);
    errno = saved;
    if (base) {
        *marks = FLAG_STAGING | FLAG_ACCELERATED | (current->reused ? FLAG_REUSED : 0);
    } else if ((base = mmap(addr, length, prot, flags, fd, offset)) != MAP_FAILED) {
        *marks = FLAG_STAGING;
        staging_adopt(base, length);
    }
    return base;
}

int staging_munmap(void *addr, size_t length, unsigned *marks) {
    struct range live = staging_live();
    if (path.step && addr && addr == live.base && length == live.length) {
        int saved = errno;
        end_copying();
        bool ours = !path.current.why_not && staging_retire(&path.step->resources);
        errno = saved;
        *marks = FLAG_STAGING | (ours ? FLAG_ACCELERATED : 0);
        if (ours) return 0;
    }
    staging_note_unmap(addr, length);
    return munmap(addr, length);
}

static bool inside(struct range range, const void *start, size_t length) {
    size_t offset = (uintptr_t)start - (uintptr_t)range.base;
    return offset < range.length && length <= range.length - offset;
}

static bool outside(struct range range, const void *start, size_t length) {
    uintptr_t first = (uintptr_t)start, base = (uintptr_t)range.base;
    return first + length <= base || first >= base + range.length;
}

void *staging_memmove(void *to, const void *from, size_t length) {
    struct range live = staging_live();
    bool to_staging = inside(live, to, length);
    const void *staged = to_staging ? to : from, *other = to_staging ? from : to;
    if (!path.step || !live.base || !length || !inside(live, staged, length) ||
        !outside(live, other, length))
        return memmove(to, from, length);

    int saved = errno;
    struct outcome *current = &path.current;
    unsigned marks = to_staging ? FLAG_TO_STAGING : 0, threads = 0;
    uint64_t start_ns = now_ns();
    if (current->why_not) memmove(to, from, length);
    else threads = transfer(to, from, length, to_staging, &path.step->resources);
    if (threads) {
        marks |= FLAG_ACCELERATED;
        current->accelerated += length;
        current->threads = (unsigned)larger(current->threads, threads);
    }
    current->copied += length;
    record_copy(start_ns, staged, other, length, marks, threads ? threads : 1);
    errno = saved;
    return to;
}

/* Faults in a buffer of that many bytes. With 0, gives back the one that was prepared or kept. */
static struct answer prepare(const char *bytes) {
    struct resources resources = resources_now();
    uint64_t length;
    const char *end = scan_number(bytes, &length);
    if (!end || *end) return FAILURE(CODE_INVALID, "the size makes no sense");
    if (length) return staging_prepare(length, &resources);
    staging_drop_kept(&resources);
    return DONE;
}

static const struct order orders[] = {{"PREPARE", prepare}, {0}};

static void put_outcome(struct text *out, const char *prefix, const struct outcome *outcome) {
    if (!outcome->name) return;
    put_number_field(out, prefix, "result", outcome->result);
    put_number_field(out, prefix, "copied", outcome->copied);
    put_number_field(out, prefix, "accelerated", outcome->accelerated);
    put_number_field(out, prefix, "threads", outcome->threads);
    put_number_field(out, prefix, "reused", outcome->reused);
    put_field(out, prefix, "copy", outcome->copy);
    put_field(out, prefix, "why_not", outcome->why_not);
    put_number_field(out, prefix, "spilled", outcome->spilled);
    put_field(out, prefix, "why_not_spill", outcome->why_not_spill);
}

static void put_status(struct text *out) {
    struct range live = staging_live();
    put_number_field(out, "", "skip_zeros", settings.skip_zeros);
    put_number_field(out, "", "max_ram", settings.max_ram);
    put_field(out, "", "spill", settings.spill);
    put_number_field(out, "", "staging_address", (uintptr_t)live.base);
    put_number_field(out, "", "staging_bytes", live.base ? live.length : 0);
    put_number_field(out, "", "kept_bytes", staging_kept());
    put_number_field(out, "", "busy", pass_busy());
    put_number_field(out, "", "background_ns", pass_duration_ns());
    put_field(out, "", "last", path.last);
    put_outcome(out, "checkpoint.", &path.checkpoint);
    put_outcome(out, "restore.", &path.restore);
}

static void forget(void) {
    path.step = NULL;
    path.checkpoint = path.restore = (struct outcome){0};
    path.last = NULL;
    pool_forget();
    staging_forget();
}

const struct participant staging_path = {
    .before = before,
    .after = after,
    .orders = orders,
    .put_status = put_status,
    .forget = forget,
};
