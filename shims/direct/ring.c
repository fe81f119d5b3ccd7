#include "direct/ring.h"

#include "base/codec.h"
#include "base/parallel.h"
#include "record/recorder.h"

/* Eleven copiers fill a PCIe 5.0 link. On the way out more can help, as they also fault pages in.
 */
enum { MOST_COPIERS_IN = 12, MOST_COPIERS_OUT = 23 };
/* Beside one slot for each copier. */
enum { SLOTS_FOR_GPU = 3 * LONGEST_RUN + 1, MAX_SLOTS = MOST_COPIERS_OUT + SLOTS_FOR_GPU };
enum { CHUNKS_PER_RECORD = 64 };
/* A worker with nothing to do spins this long, and then naps. */
#define SPIN_NS (200 * MICROSECOND)
#define NAP_NS (50 * MICROSECOND)

/* Move i uses slot i % slots. The GPU's side of the moves starts and ends in order. */
static struct {
    struct work *work;
    struct moves moves;
    bool out;
    size_t slots;
    char *memory;
    uint64_t visible;
    struct slot {
        _Alignas(64) atomic_size_t copied; /* one more than the last move that a worker has done */
        void *event;
        void *awaited; /* the event that follows its move: that of the last slot in its run */

    } each[MAX_SLOTS];
    unsigned packs;                      /* launches so far */
    size_t started;                      /* on the GPU's side */
    _Alignas(64) atomic_size_t finished; /* likewise */
    _Alignas(64) atomic_size_t taken;    /* by workers */
    _Alignas(64) atomic_bool stop, copy_failed;
    struct step_record record;
} ring;

static struct slot *slot_of(size_t move) { return &ring.each[move % ring.slots]; }
static size_t offset_of(size_t move) { return move % ring.slots * CHUNK_BYTES; }

/* Returns whether there was a slot to copy. */
static bool copy_one(void) {
    size_t next = ring.taken, allowed = ring.finished + (ring.out ? 0 : ring.slots);
    if (next >= smaller(allowed, ring.moves.count)) return false;
    if (!atomic_compare_exchange_strong(&ring.taken, &next, next + 1)) return true;
    const struct keeper *keeper = ring.work->keeper;
    const struct chunk *chunk = ring.moves.each[next].kept;
    char *buffer = ring.memory + offset_of(next);
    if (ring.out ? keeper->put(chunk, buffer) : keeper->get(chunk, buffer))
        slot_of(next)->copied = next + 1;
    else ring.copy_failed = ring.stop = true;
    return true;
}

static void copy_all(unsigned index) {
    (void)index;
    for (uint64_t idle_since = now_ns(); !ring.stop && ring.taken < ring.moves.count;) {
        if (copy_one()) idle_since = now_ns();
        else if (now_ns() - idle_since > SPIN_NS) nap(NAP_NS);
        else
            for (unsigned i = 0; i < 32; i++) relax();
    }
}

bool pin(struct work *work, struct range range, uint64_t *visible) {
    enum { DEVICE_MAP = 2 };
    int result = cuda.cuMemHostRegister_v2(range.base, range.length, DEVICE_MAP);
    work->outcome->pinning_failed = result;
    if (!cuda_did(work, result)) return false;
    if (cuda_did(work, cuda.cuMemHostGetDevicePointer_v2(visible, range.base, 0))) return true;
    cuda.cuMemHostUnregister(range.base);
    return false;
}

static bool fault_slot(void *memory, size_t index, unsigned thread) {
    (void)thread;
    sys(SYS_madvise, (char *)memory + index * CHUNK_BYTES, CHUNK_BYTES, MADV_POPULATE_WRITE);
    return true;
}

static uint64_t cursors(const struct work *work, unsigned launch_number) {
    return work->context->workspace + offsetof(struct workspace, cursors[launch_number % 2]);
}

static bool open_ring(struct work *work, struct moves moves, bool out, unsigned copiers) {
    enum { NO_TIMING = 2 };
    memset(&ring, 0, sizeof ring);
    ring.work = work;
    ring.moves = moves;
    ring.out = out;
    ring.slots = smaller(copiers + SLOTS_FOR_GPU, moves.count);
    if (!(ring.memory = map_huge(ring.slots * CHUNK_BYTES))) return out_of_host_memory(work);
    in_parallel(ring.slots, (unsigned)smaller(copiers, ring.slots / 4), fault_slot, ring.memory);
    uint64_t visible;
    if (!pin(work, (struct range){ring.memory, ring.slots * CHUNK_BYTES}, &visible)) return false;
    ring.visible = visible;
    for (size_t i = 0; i < ring.slots; i++)
        if (!cuda_did(work, cuda.cuEventCreate(&ring.each[i].event, NO_TIMING))) return false;
    if (out &&
        !cuda_did(work, cuda.cuMemsetD32Async(cursors(work, 0), 0, LONGEST_RUN, work->stream)))
        return false;
    workers_start(&phase_workers, (unsigned)smaller(copiers, moves.count), copy_all);
    ring.record = (struct step_record){STEP_TRANSFER, now_ns(), .marks = work->marks,
                                       .threads = phase_workers.count};
    return true;
}

static bool close_ring(struct work *work, bool ok) {
    if (!ok) ring.stop = true;
    while (!ring.stop && copy_one()) continue;
    workers_join(&phase_workers, UINT64_MAX);
    ok &= work_finish(work);
    if (ring.copy_failed)
        ok = keeper_did(work, ring.out ? "a chunk could not be written to the store"
                                       : "a chunk in the store is missing or damaged");
    ring.record.failed = !ok;
    if (ring.record.step) record_step(ring.record);
    for (size_t i = 0; i < ring.slots; i++)
        if (ring.each[i].event) cuda.cuEventDestroy_v2(ring.each[i].event);
    if (ring.visible) cuda.cuMemHostUnregister(ring.memory);
    unmap(ring.memory, ring.slots * CHUNK_BYTES);
    return ok;
}

static void count_finished(struct work *work, const struct chunk *chunk) {
    work->outcome->moved += chunk->length;
    if (chunk->encoding == CHUNK_PACKED) work->outcome->packed += CHUNK_BYTES;
    if (ring.record.length == CHUNKS_PER_RECORD * CHUNK_BYTES) {
        record_step(ring.record);
        ring.record.start_ns = now_ns();
        ring.record.length = ring.record.moved = 0;
    }
    ring.record.length += CHUNK_BYTES;
    ring.record.moved += chunk->length;
    ring.finished++;
}

static const struct chunk *chunk_of(size_t index) {
    return ring.out ? &ring.moves.each[index].found : ring.moves.each[index].kept;
}

static bool start_out(struct work *work, size_t index, size_t count) {
    struct move *move = &ring.moves.each[index];
    if (move->found.encoding != CHUNK_PACKED)
        return cuda_did(work,
                        cuda.cuMemcpyDtoHAsync_v2(ring.memory + offset_of(index), move->address,
                                                  count * CHUNK_BYTES, work->stream));
    uint64_t to = ring.visible + offset_of(index), now = cursors(work, ring.packs);
    uint64_t next = cursors(work, ++ring.packs);
    return launch(work, work->context->pack, TILES, (unsigned)count,
                  (void *[]){&to, &move->address, &now, &next});
}

bool start_in(struct work *work, const struct move *move, size_t count, const char *pinned,
              uint64_t visible) {
    uint64_t to = move->address;
    uint32_t length = count > 1 ? CHUNK_BYTES : move->kept->length;
    if (move->kept->encoding == CHUNK_PACKED)
        return launch(work, work->context->unpack, TILES, (unsigned)count,
                      (void *[]){&to, &visible, &length});
    return cuda_did(work, cuda.cuMemcpyHtoDAsync_v2(to, pinned, count * CHUNK_BYTES, work->stream));
}

/* Starts the GPU's side of a run of moves. */
static bool start(struct work *work, size_t first, size_t count) {
    void *event = slot_of(first + count - 1)->event;
    size_t offset = offset_of(first);
    for (size_t i = first; i < first + count; i++) slot_of(i)->awaited = event;
    return (ring.out ? start_out(work, first, count)
                     : start_in(work, &ring.moves.each[first], count, ring.memory + offset,
                                ring.visible + offset)) &&
           cuda_did(work, cuda.cuEventRecord(event, work->stream));
}

/* The GPU has filled the slot. */
static bool finish_out(struct work *work, size_t index) {
    struct move *move = &ring.moves.each[index];
    const struct tile_entry *entries = (const void *)(ring.memory + offset_of(index));
    move->found.length = CHUNK_BYTES;
    if (move->found.encoding == CHUNK_PACKED) {
        move->found.length = TILE_TABLE_BYTES;
        for (size_t i = 0; i < TILES; i++) move->found.length += entries[i].length;
    }
    if (move->found.length > CHUNK_BYTES) { /* the sized-up tiles were not like the others */
        move->found.encoding = CHUNK_RAW;
        return start(work, index, 1);
    }
    if (!keeper_did(work, work->keeper->reserve(&move->found, move->kept))) return false;
    *move->kept = move->found;
    count_finished(work, move->kept);
    return true;
}

static bool may_start(size_t index) {
    if (!ring.out) return slot_of(index)->copied == index + 1;
    return index < ring.slots || slot_of(index)->copied == index - ring.slots + 1;
}

/* Whether one copy or launch can do this move along with the one before it. */
static bool continues(size_t index) {
    const struct move *move = &ring.moves.each[index], *before = move - 1;
    return index < ring.moves.count && index % ring.slots && move->region == before->region &&
           move->address == before->address + CHUNK_BYTES &&
           chunk_of(index)->encoding == chunk_of(index - 1)->encoding;
}

/* How many moves to start now. Each start leaves the link idle for some microseconds, so while the
 * GPU has enough to do, a run is left to grow. */
static size_t next_run(void) {
    size_t first = ring.started, count = 1;
    if (first == ring.moves.count || !may_start(first)) return 0;
    for (; count < LONGEST_RUN && continues(first + count); count++)
        if (!may_start(first + count)) return first - ring.finished > LONGEST_RUN ? 0 : count;
    return count;
}

/* Without a mapper, the moves go out. */
static bool turn(struct work *work, struct moves moves, const struct mapper *mapper) {
    if (!moves.count) return true;
    unsigned copiers = (unsigned)smaller(work->resources->threads - 1,
                                         mapper ? MOST_COPIERS_IN : MOST_COPIERS_OUT);
    uint64_t began = now_ns();
    bool ok = open_ring(work, moves, !mapper, copiers);
    /* While this thread copies, it leaves the GPU waiting. That pays only if copiers are scarce. */
    bool helps = phase_workers.count < 4;
    while (ok && !ring.stop && ring.finished < moves.count) {
        size_t oldest = ring.finished, run = next_run();
        int result = RESULT_NOT_READY;
        if (run) {
            ok = (!mapper || mapper->ensure(work, moves.each[ring.started].region)) &&
                 start(work, ring.started, run);
            ring.started += run;
        } else if (oldest < ring.started &&
                   !(result = cuda.cuEventQuery(slot_of(oldest)->awaited))) {
            if (mapper) count_finished(work, moves.each[oldest].kept);
            else ok = finish_out(work, oldest);
        } else if (result != RESULT_NOT_READY) {
            ok = cuda_did(work, result);
        } else if (!helps || !copy_one()) {
            if (mapper) ok = mapper->map_ahead(work);
            if (helps) sys(SYS_sched_yield);
        }
    }
    ok = close_ring(work, ok);
    work->outcome->transfer_ns += now_ns() - began;
    return ok;
}

bool ring_out(struct work *work, struct moves moves) { return turn(work, moves, NULL); }

bool ring_in(struct work *work, struct moves moves, const struct mapper *mapper) {
    return turn(work, moves, mapper);
}
