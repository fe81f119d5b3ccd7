/* What the stages of saving and refilling share. Only the service thread calls these. Those that
 * return a bool say whether all went well, and otherwise leave the reason in the outcome. */
#pragma once
#include "base/keeper.h"
#include "direct/contexts.h"
#include "direct/regions.h"

/* What became of a checkpoint, a restore or a copy ahead. Sizes are of GPU memory. */
struct direct_outcome {
    uint64_t total, zeros, dropped, unchanged, packed;
    uint64_t moved; /* over the link */
    uint64_t duration_ns, transfer_ns;
    const char *why_not;
    uint32_t result; /* for the client, if it failed */
    bool keeper_failed, pinning_failed;
};

/* One chunk on its way. */
struct move {
    uint64_t address;
    struct region *region;
    struct chunk *kept;
    struct chunk found; /* by the last survey; the encoding is the one that would suit it */
    bool skipped;
};

struct moves {
    struct move *each;
    size_t count, room;
};

#define EVERYTHING UINT64_MAX

struct work {
    const struct keeper *keeper;
    const struct resources *resources;
    struct key key;
    unsigned marks; /* for the record */
    struct direct_outcome *outcome;
    uint64_t wanted;           /* on the way out: the bytes that are to be away, or EVERYTHING */
    uint64_t waits_until_ns; /* on the way in: for another program to give GPU memory back */

    /* Between `work_enter` and `work_leave`. */
    struct context *context;
    struct thread_setting before;
    void *stream; /* the context's */
    struct moves moves;
};

/* The owner of the service thread's claims. */
extern const char service_thread[1];

static inline bool is_held(const struct region *region) { return region->claim == service_thread; }

/* Whether the context that has been entered moves it. */
static inline bool is_ours(const struct work *work, const struct region *region) {
    return is_held(region) && region->context == work->context;
}

/* Whether the GPU has its contents. */
static inline bool is_ready(const struct region *region) {
    return !region->away && !region->unfilled;
}

static inline bool is_dropped(const struct region *region, size_t chunk) {
    return chunk >= region->dropped.first && chunk < region->dropped.end;
}

static inline uint64_t dropped_bytes(const struct region *region) {
    return (region->dropped.end - region->dropped.first) * CHUNK_BYTES;
}

/* These keep the first failure. */
bool work_failed(struct work *work, const char *why, uint32_t result);
bool out_of_host_memory(struct work *work);
bool keeper_did(struct work *work, const char *why_not);
bool cuda_did(struct work *work, int result);

/* Makes the context current. Call `work_leave` whatever this returns. */
bool work_enter(struct work *work, struct context *context);
bool work_leave(struct work *work);

/* Before the driver's checkpoint. A stream of ours that went through one would ruin its context
 * when we used it after the restore. */
void work_end_streams(void);

/* Sets `moves` to the chunks of its regions that are `wanted`, but for those that are dropped. */
void work_list(struct work *work, bool (*wanted)(const struct region *region));
bool is_chosen(const struct region *region);

/* The keeper is to have nothing for this chunk. */
void work_keep_zeros(struct work *work, struct chunk *kept);

/* Waits until the GPU has done all that was asked. */
bool work_finish(struct work *work);

/* Has the GPU fill in `found`. Only with `size_up` can it say that a chunk is worth packing. */
bool survey(struct work *work, struct moves moves, bool size_up);

/* Starts a kernel of 256 threads a block. */
bool launch(struct work *work, void *kernel, unsigned width, unsigned height, void **arguments);

/* The keeper's `begin` and `end`. With a store, these and the steps between are recorded as its. */
bool work_begin_keeper(struct work *work, bool writing);
const char *work_end_keeper(struct work *work, bool complete);
void work_record_store(const struct work *work, uint64_t began_ns);
