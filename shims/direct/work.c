#include "direct/work.h"

#include "base/codec.h"
#include "base/digest.h"
#include "record/recorder.h"

const char service_thread[1];

bool work_failed(struct work *work, const char *why, uint32_t result) {
    if (work->outcome->why_not) return false;
    work->outcome->why_not = why;
    work->outcome->result = result;
    return false;
}

bool out_of_host_memory(struct work *work) {
    return work_failed(work, "host memory ran out", RESULT_OUT_OF_MEMORY);
}

bool keeper_did(struct work *work, const char *why_not) {
    if (!why_not) return true;
    if (work->outcome->keeper_failed) work->outcome->why_not = why_not; /* its `end` knows best */
    work->outcome->keeper_failed = true;
    return work_failed(work, why_not, RESULT_OPERATING_SYSTEM);
}

bool cuda_did(struct work *work, int result) {
    if (result == RESULT_OUT_OF_MEMORY)
        return work_failed(work, "the driver ran out of memory", RESULT_OUT_OF_MEMORY);
    return !result || work_failed(work, "one of our calls to the driver failed", RESULT_UNKNOWN);
}

bool is_chosen(const struct region *region) { return is_held(region) && region->chosen; }

void work_list(struct work *work, bool (*wanted)(const struct region *region)) {
    struct moves *moves = &work->moves;
    moves->count = 0;
    EACH_REGION(region) {
        if (!is_ours(work, region) || !wanted(region)) continue;
        for (size_t i = 0; i < chunks_in(region); i++)
            if (!is_dropped(region, i))
                moves->each[moves->count++] = (struct move){
                    .address = region->address + i * CHUNK_BYTES, region, &region->chunks[i]};
    }
}

static bool has_stream(struct work *work) {
    enum { NON_BLOCKING = 1 };
    void *stream = work->context->stream;
    if (!stream && !cuda_did(work, cuda.cuStreamCreate(&stream, NON_BLOCKING))) return false;
    work->stream = work->context->stream = stream;
    return true;
}

static void end_stream(const struct context *context) {
    struct thread_setting before;
    if (!context->stream || !context->usable || context_has_ended(context)) return;
    if (!cuda_enter(context->handle, &before)) cuda.cuStreamDestroy_v2(context->stream);
    cuda_leave(&before);
}

void work_end_streams(void) {
    EACH_CONTEXT(context) {
        if (!context->stream) continue;
        bool borrowed = claim_try(&context->claim, service_thread);
        if (context->claim == service_thread) end_stream(context);
        context->stream = NULL;
        if (borrowed) context->claim = NULL;
    }
}

bool work_enter(struct work *work, struct context *context) {
    struct moves *moves = &work->moves;
    work->context = context;
    if (!cuda_did(work, cuda_enter(context->handle, &work->before)) || !has_stream(work))
        return false;
    EACH_REGION(region) moves->room += is_ours(work, region) ? chunks_in(region) : 0;
    return !moves->room || (moves->each = map_zeros(moves->room * sizeof *moves->each)) ||
           out_of_host_memory(work);
}

void work_keep_zeros(struct work *work, struct chunk *kept) {
    if (kept->encoding >= CHUNK_RAW) work->keeper->drop(kept);
    *kept = (struct chunk){.encoding = CHUNK_ZEROS};
}

/* It polls: a blocking wait may depend on another thread of the driver's, which CRIU has frozen. */
bool work_finish(struct work *work) {
    int result;
    while ((result = cuda.cuStreamQuery(work->stream)) == RESULT_NOT_READY) sys(SYS_sched_yield);
    return cuda_did(work, result);
}

bool work_leave(struct work *work) {
    bool ok = work->stream && work_finish(work);
    work->stream = NULL;
    unmap(work->moves.each, work->moves.room * sizeof *work->moves.each);
    work->moves = (struct moves){0};
    cuda_leave(&work->before);
    return ok;
}

bool launch(struct work *work, void *kernel, unsigned width, unsigned height, void **arguments) {
    return cuda_did(work, cuda.cuLaunchKernel(kernel, width, height, 1, BLOCK_THREADS, 1, 1, 0,
                                              work->stream, arguments, NULL));
}

static enum encoding suitable(const struct finding *finding, bool sized_up) {
    /* Of the 8 bits of a high byte. With more, packing would save under 8% of the chunk. */
    const uint32_t most_bits = SIZED_UP_TILES * SAMPLES * 27 / 4;
    if (!finding->has_data) return CHUNK_ZEROS;
    return sized_up && finding->sampled_bits <= most_bits ? CHUNK_PACKED : CHUNK_RAW;
}

static bool survey_batch(struct work *work, struct move *moves, uint32_t count, bool size_up) {
    enum {
        MOST_ROWS = 33
    }; /* each draws the keys again; this many fill 132 multiprocessors evenly */
    static struct finding findings[SURVEY_BATCH];
    struct context *context = work->context;
    size_t length = count * sizeof *findings;
    void *stream = work->stream, *arguments[] = {&context->workspace, &count, &work->key};
    for (size_t i = 0; i < count; i++) findings[i] = (struct finding){.address = moves[i].address};
    if (!cuda_did(work, cuda.cuMemcpyHtoDAsync_v2(context->workspace, findings, length, stream)) ||
        !launch(work, context->survey, DIGEST_SLICES, (unsigned)smaller(count, MOST_ROWS),
                arguments) ||
        (size_up && !launch(work, context->size_up, count, SIZED_UP_TILES, arguments)) ||
        !work_finish(work) ||
        !cuda_did(work, cuda.cuMemcpyDtoHAsync_v2(findings, context->workspace, length, stream)) ||
        !work_finish(work))
        return false;
    for (size_t i = 0; i < count; i++) {
        struct chunk *found = &moves[i].found;
        *found = (struct chunk){.encoding = suitable(&findings[i], size_up)};
        memcpy(found->digest.words, findings[i].sums, sizeof found->digest);
        /* Even zeros have a digest. A kernel that never ran must not pass for having found them. */
        if (!(findings[i].sums[0] | findings[i].sums[1]))
            return work_failed(work, "the digest kernel left no result", RESULT_UNKNOWN);
    }
    return true;
}

bool survey(struct work *work, struct moves moves, bool size_up) {
    for (size_t at = 0; at < moves.count; at += SURVEY_BATCH)
        if (!survey_batch(work, moves.each + at, (uint32_t)smaller(SURVEY_BATCH, moves.count - at),
                          size_up))
            return false;
    return true;
}

void work_record_store(const struct work *work, uint64_t began_ns) {
    if (work->marks & FLAG_STORE)
        record_step((struct step_record){STEP_STORE, began_ns, .marks = work->marks});
}

bool work_begin_keeper(struct work *work, bool writing) {
    uint64_t began = now_ns();
    if (!work->keeper->locate) work->marks |= FLAG_STORE;
    const char *why_not = work->keeper->begin(writing, &work->key, work->resources);
    work_record_store(work, began);
    return keeper_did(work, why_not);
}

const char *work_end_keeper(struct work *work, bool complete) {
    uint64_t began = now_ns();
    const char *why_not = work->keeper->end(complete);
    work_record_store(work, began);
    return why_not;
}
