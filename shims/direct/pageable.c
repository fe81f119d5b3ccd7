#include "direct/ring.h"
#include "record/recorder.h"

static bool bring_in(struct work *work, const struct move *move, char *buffers) {
    const struct chunk *chunk = move->kept;
    bool packed = chunk->encoding == CHUNK_PACKED;
    char *kept = packed ? buffers + CHUNK_BYTES : buffers;
    if (!work->keeper->get(chunk, kept) || (packed && !chunk_unpack(buffers, kept, chunk->length)))
        return keeper_did(work, "a chunk of the image is missing or damaged");
    return cuda_did(work,
                    cuda.cuMemcpyHtoDAsync_v2(move->address, buffers, CHUNK_BYTES, work->stream)) &&
           work_finish(work);
}

bool pageable_in(struct work *work, struct moves moves, const struct mapper *mapper) {
    uint64_t length = moves.count * CHUNK_BYTES;
    struct step_record record = {STEP_TRANSFER, now_ns(), length, .moved = length,
                                 .marks = work->marks};
    char *buffers = map_zeros(2 * CHUNK_BYTES);
    bool ok = buffers || out_of_host_memory(work);
    for (const struct move *move = moves.each; ok && move < moves.each + moves.count; move++)
        ok = mapper->ensure(work, move->region) && bring_in(work, move, buffers);
    unmap(buffers, 2 * CHUNK_BYTES);
    record.failed = !ok;
    record_step(record);
    work->outcome->moved += length;
    work->outcome->transfer_ns += now_ns() - record.start_ns;
    return ok;
}
