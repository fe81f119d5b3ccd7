/* Moves chunks between the GPU and a keeper through a ring of pinned slots. The service thread
 * makes every CUDA call, since the driver's lock blocks all others; workers copy whole slots. */
#pragma once
#include "direct/work.h"

/* Moves each to its keeper, packed if its `found` says so, and sets its `kept`. */
bool ring_out(struct work *work, struct moves moves);

/* How the way in gets GPU memory to write to. */
struct mapper {
    bool (*ensure)(struct work *work, struct region *region);
    bool (*map_ahead)(struct work *work); /* for when there is nothing else to do */
};

bool ring_in(struct work *work, struct moves moves, const struct mapper *mapper);

/* The same with no ring and no workers: it pins the keeper's own memory. That costs less than a
 * copy where cores are few. */
bool in_place_in(struct work *work, struct moves moves, const struct mapper *mapper);

/* The same with nothing pinned, one chunk at a time. It is slow, and the last resort. */
bool pageable_in(struct work *work, struct moves moves, const struct mapper *mapper);

/* Starts a run of like chunks on their way in, from pinned memory that the GPU
 * knows as `visible`. */
bool start_in(struct work *work, const struct move *move, size_t count, const char *pinned,
              uint64_t visible);

/* Pins the range, and gives the GPU's address for it. */
bool pin(struct work *work, struct range range, uint64_t *visible);
