#include "direct/ring.h"
#include "record/recorder.h"

struct pinned {
    struct range range;
    uint64_t visible;
};

/* Recent ones are the likeliest: a chunk's neighbours were mostly saved along with it. */
static struct pinned *find(struct pinned *list, size_t count, const char *base) {
    while (count--)
        if (list[count].range.base == base) return &list[count];
    return NULL;
}

/* The GPU reads one extent while the next is pinned. Unpinning meanwhile would halve the rate. */
bool in_place_in(struct work *work, struct moves moves, const struct mapper *mapper) {
    if (!moves.count) return true;
    struct step_record record = {STEP_TRANSFER, now_ns(), .marks = work->marks};
    struct pinned *list = map_zeros(moves.count * sizeof *list);
    size_t count = 0;
    bool ok = list || out_of_host_memory(work);
    for (struct move *move = moves.each; ok && move < moves.each + moves.count; move++) {
        struct range extent;
        const char *bytes = work->keeper->locate(move->kept, &extent);
        struct pinned *pinned = find(list, count, extent.base);
        if (!pinned) {
            *(pinned = &list[count]) = (struct pinned){extent, 0};
            count += ok = pin(work, extent, &pinned->visible);
        }
        ok = ok && mapper->ensure(work, move->region) &&
             start_in(work, move, 1, bytes, pinned->visible + (uint64_t)(bytes - extent.base));
        record.length += CHUNK_BYTES;
        record.moved += move->kept->length;
        if (move->kept->encoding == CHUNK_PACKED) work->outcome->packed += CHUNK_BYTES;
    }
    ok &= work_finish(work);
    while (count) cuda.cuMemHostUnregister(list[--count].range.base);
    unmap(list, moves.count * sizeof *list);
    record.failed = !ok;
    record_step(record);
    work->outcome->moved += record.moved;
    work->outcome->transfer_ns += now_ns() - record.start_ns;
    return ok;
}
