#include "direct/save.h"

#include "base/parallel.h"
#include "base/settings.h"
#include "direct/choice.h"
#include "direct/holding.h"
#include "direct/ring.h"
#include "record/recorder.h"

enum { MOST_SCRATCH_CHUNKS = 256 };

struct search {
    const struct keeper *keeper;
    struct move *moves;
};

static bool look_for(void *what, size_t index, unsigned thread) {
    struct search *search = what;
    struct move *move = &search->moves[index];
    (void)thread;
    move->skipped =
        move->found.encoding == CHUNK_ZEROS || search->keeper->find(&move->found, move->kept);
    return true;
}

/* Surveys the moves, and leaves in the list only those that must cross the link. */
static bool sift(struct work *work, struct moves *moves) {
    struct step_record record = {STEP_DIGEST, now_ns(), moves->count * CHUNK_BYTES,
                                 .marks = work->marks};
    size_t left = 0;
    record.failed = !survey(work, *moves, settings.pack);
    for (size_t i = 0; !record.failed && i < moves->count; i++)
        if (moves->each[i].found.encoding == CHUNK_ZEROS) record.zeros += CHUNK_BYTES;
    record_step(record);
    if (record.failed) return false;
    /* A store reads each chunk that it finds. In memory, threads would only cost time. */
    unsigned threads = work->keeper->locate ? 1 : work->resources->threads;
    uint64_t began = now_ns();
    in_parallel(moves->count, threads, look_for, &(struct search){work->keeper, moves->each});
    work_record_store(work, began);
    for (struct move *move = moves->each; move < moves->each + moves->count; move++) {
        if (!move->skipped) {
            moves->each[left++] = *move;
            continue;
        }
        bool zeros = move->found.encoding == CHUNK_ZEROS;
        if (zeros && move->kept->encoding >= CHUNK_RAW) work->keeper->drop(move->kept);
        *move->kept = move->found;
        if (!zeros) work->outcome->unchanged += CHUNK_BYTES;
    }
    moves->count = left;
    work->outcome->zeros += record.zeros;
    return true;
}

static bool expect(struct work *work, size_t chunks) {
    return !work->keeper->expect || keeper_did(work, work->keeper->expect(chunks));
}

static void drop_dead_chunks(struct work *work, struct region *region) {
    for (size_t i = region->dropped.first; i < region->dropped.end; i++)
        work_keep_zeros(work, &region->chunks[i]);
    work->outcome->dropped += dropped_bytes(region);
}

/* Leaves in `moves` what must be written, and has the keeper expect it. */
static bool plan(struct work *work) {
    struct moves *moves = &work->moves;
    if (!choose(work)) return false;
    EACH_REGION(region) {
        if (!is_ours(work, region) || !region->chosen) continue;
        drop_dead_chunks(work, region);
        work->outcome->total += region->length;
        region->dirty = 0;
    }
    if (!sift(work, moves)) return false;
    /* Data that has changed since the last time is likely to change again. Not so zeros that were
     * written to: a cache fills once, and most of it then stays as it is for long. */
    for (struct move *move = moves->each; move < moves->each + moves->count; move++)
        move->region->dirty += move->kept->encoding >= CHUNK_RAW;
    return expect(work, moves->count);
}

static bool save_context(struct work *work) { return plan(work) && ring_out(work, work->moves); }

/* Kernels may write to a chunk between its digest and its copy, so both are made from a snapshot.
 */
static bool save_through(struct work *work, struct moves batch, uint64_t scratch) {
    for (size_t i = 0; i < batch.count; i++) {
        uint64_t from = batch.each[i].address,
                 to = batch.each[i].address = scratch + i * CHUNK_BYTES;
        if (!cuda_did(work, cuda.cuMemcpyDtoDAsync_v2(to, from, CHUNK_BYTES, work->stream)))
            return false;
    }
    return sift(work, &batch) && ring_out(work, batch);
}

static bool save_context_ahead(struct work *work) {
    struct moves *moves = &work->moves;
    if (!plan(work)) return false;
    if (!moves->count) return true;
    uint64_t scratch;
    size_t free = 0, total;
    cuda.cuMemGetInfo_v2(&free, &total);
    /* Most of what is free stays so, for the program's own allocations. */
    size_t room = smaller(smaller(moves->count, MOST_SCRATCH_CHUNKS), free / 8 / CHUNK_BYTES);
    if (!room || cuda.cuMemAlloc_v2(&scratch, room * CHUNK_BYTES))
        return work_failed(work, "the GPU has no free memory to copy through",
                           RESULT_OUT_OF_MEMORY);
    bool ok = true;
    for (size_t at = 0; ok && at < moves->count; at += room)
        ok = save_through(
            work, (struct moves){moves->each + at, smaller(room, moves->count - at), 0}, scratch);
    ok &= work_finish(work);
    cuda.cuMemFree_v2(scratch);
    return ok;
}

static bool save_each(struct work *work, bool (*save_one)(struct work *work)) {
    if (!work_begin_keeper(work, true)) return false;
    bool ok = true;
    EACH_HELD_CONTEXT(context) {
        ok = work_enter(work, context) && save_one(work);
        if (!(ok &= work_leave(work))) break;
    }
    return keeper_did(work, work_end_keeper(work, ok)) && ok;
}

bool save(struct work *work) { return save_each(work, save_context); }
bool save_ahead(struct work *work) { return save_each(work, save_context_ahead); }

void unmap_regions(struct work *work) {
    struct step_record record = {STEP_UNMAP, now_ns(), .marks = work->marks};
    EACH_HELD_CONTEXT(context) {
        struct thread_setting before;
        cuda_enter(context->handle, &before);
        EACH_REGION(region) {
            if (!is_chosen(region) || region->context != context) continue;
            if ((region->away = !region_unmap(region))) record.length += region->length;
            else region_leave(region);
        }
        cuda_leave(&before);
    }
    record_step(record);
}
