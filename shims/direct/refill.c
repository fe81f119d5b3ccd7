#include "direct/refill.h"

#include "direct/away.h"
#include "direct/holding.h"
#include "direct/ring.h"
#include "record/recorder.h"

/* With up to this many threads, pinning the copy in place beats copying it into the ring. */
enum { FEW_THREADS = 4 };

/* No region of this context before it is still away. */
static struct region *next_to_map;

/* What is left free while we wait for another program to leave. That needs a little to do so. */
#define SPARE (32 * MIB)
#define RETRY_NS (200 * MICROSECOND)

/* Whether to leave it away for now, since there is no room for it and there may be soon. */
static bool must_wait(const struct work *work, const struct region *region) {
    size_t free, total;
    return region->away && now_ns() < work->waits_until_ns &&
           !cuda.cuMemGetInfo_v2(&free, &total) && free < region->length + SPARE;
}

static int map_when_there_is_room(struct work *work, struct region *region) {
    for (;; nap(RETRY_NS)) {
        if (must_wait(work, region)) continue;
        int result = region_map(region);
        if (result != RESULT_OUT_OF_MEMORY || now_ns() >= work->waits_until_ns) return result;
    }
}

/* Maps it, and has the GPU set its zeros. */
static bool ensure(struct work *work, struct region *region) {
    if (is_ready(region)) return true;
    int result = region->away ? map_when_there_is_room(work, region) : 0;
    if (result == RESULT_OUT_OF_MEMORY)
        return work_failed(work, "there is not enough free GPU memory", RESULT_OUT_OF_MEMORY);
    if (!cuda_did(work, result)) return false;
    region->away = region->unfilled = false;
    for (size_t at = 0, count = chunks_in(region); at < count; at++) {
        size_t first = at;
        while (at < count && region->chunks[at].encoding == CHUNK_ZEROS) at++;
        if (at > first &&
            !cuda_did(work, cuda.cuMemsetD32Async(region->address + first * CHUNK_BYTES, 0,
                                                  (at - first) * CHUNK_BYTES / 4, work->stream)))
            return false;
    }
    return true;
}

static struct region *next_away(const struct work *work) {
    for (; next_to_map < regions_end(); next_to_map++)
        if (is_ours(work, next_to_map) && !is_ready(next_to_map)) return next_to_map;
    return NULL;
}

static bool map_ahead(struct work *work) {
    struct region *region = next_away(work);
    return !region || must_wait(work, region) || ensure(work, region);
}

static bool map_rest(struct work *work, uint64_t length) {
    struct step_record record = {STEP_MAP, now_ns(), length, .marks = work->marks};
    for (struct region *region; !record.failed && (region = next_away(work));)
        record.failed = !ensure(work, region);
    record.failed |= !work_finish(work);
    record_step(record);
    return !record.failed;
}

static bool verify(struct work *work) {
    struct moves moves = work->moves;
    struct step_record record = {STEP_VERIFY, now_ns(), moves.count * CHUNK_BYTES,
                                 .marks = work->marks};
    bool ok = survey(work, moves, false);
    for (const struct move *move = moves.each; ok && move < moves.each + moves.count; move++) {
        const struct chunk *kept = move->kept, *found = &move->found;
        if (kept->encoding == CHUNK_ZEROS
                ? found->encoding != CHUNK_ZEROS
                : memcmp(&kept->digest, &found->digest, sizeof kept->digest) != 0)
            ok = work_failed(work, "a chunk came back with the wrong digest", RESULT_UNKNOWN);
    }
    record.failed = !ok;
    record_step(record);
    return ok;
}

/* Puts the moves that have data first, in their order, and returns those. */
static struct moves with_data(struct moves moves) {
    size_t count = 0;
    for (struct move *move = moves.each; move < moves.each + moves.count; move++) {
        if (move->kept->encoding == CHUNK_ZEROS) continue;
        struct move other = moves.each[count];
        moves.each[count++] = *move;
        *move = other;
    }
    return (struct moves){moves.each, count, 0};
}

/* By the quickest way that the driver will pin memory for. */
static bool transfer_in(struct work *work, struct moves data) {
    static const struct mapper mapper = {ensure, map_ahead};
    static bool (*const ways[])(struct work *, struct moves, const struct mapper *) = {
        in_place_in, ring_in, pageable_in};
    const struct direct_outcome before = *work->outcome;
    for (size_t i = work->keeper->locate && work->resources->threads <= FEW_THREADS ? 0 : 1;; i++) {
        if (ways[i](work, data, &mapper)) return true;
        if (!work->outcome->pinning_failed) return false;
        *work->outcome = before;
    }
}

static bool refill_context(struct work *work) {
    uint64_t dropped = 0;
    work_list(work, is_chosen);
    struct moves data = with_data(work->moves);
    cuda.cuDeviceGetUuid(work->context->uuid,
                         work->context->device); /* it may be another GPU now */
    next_to_map = regions_begin();
    EACH_REGION(region) {
        if (is_ours(work, region) && region->chosen) dropped += dropped_bytes(region);
    }
    uint64_t total = work->moves.count * CHUNK_BYTES + dropped;
    work->outcome->total += total;
    work->outcome->dropped += dropped;
    work->outcome->zeros += (work->moves.count - data.count) * CHUNK_BYTES;
    return transfer_in(work, data) && map_rest(work, total) && verify(work) &&
           away_apply_patches(work);
}

/* What was mapped so far is given back, so that a process that cannot run takes no room. If even
 * that fails, the next try fills the region as it stands. */
static void give_back(void) {
    EACH_HELD_CONTEXT(context) {
        struct thread_setting before;
        cuda_enter(context->handle, &before);
        EACH_REGION(region) {
            if (!is_chosen(region) || region->context != context || region->away) continue;
            region->away = !region_unmap(region);
            region->unfilled = !region->away;
        }
        cuda_leave(&before);
    }
}

bool refill(struct work *work) {
    if (!work_begin_keeper(work, false)) return false;
    bool ok = true;
    EACH_REGION(region) if (is_held(region)) region->chosen = !is_ready(region);
    EACH_HELD_CONTEXT(context) {
        ok = work_enter(work, context) && refill_context(work);
        if (!(ok &= work_leave(work))) break;
    }
    const char *why_not = work_end_keeper(work, ok);
    if (!ok) keeper_did(work, why_not);
    if (!ok) give_back();
    return ok;
}
