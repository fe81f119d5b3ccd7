/* What the stages of saving and refilling share. Only the service thread calls these. Those that
 * return a bool say whether all went well, and otherwise leave the reason in the outcome. */
#pragma once
#include "base/keeper.h"
#include "direct/contexts.h"
#include "direct/regions.h"

/* What became of a checkpoint, a restore or a copy ahead. Sizes are of GPU memory. */
struct direct_outcome {
    uint64_t total, zeros, unchanged, packed;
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

struct work {
    const struct keeper *keeper;
    const struct resources *resources;
    struct key key;
    unsigned marks; /* for the record */
    struct direct_outcome *outcome;

    /* Between `work_enter` and `work_leave`. */
    struct context *context;
    struct thread_setting before;
    /* Only one. Copies that run side by side slow each other down. And kernels that do make each
     * kernel of the program's graphs take 0.2 us longer, until the context is rebuilt. */
    void *stream;
    struct moves moves;
};

/* The owner of the service thread's claims. */
extern const char service_thread[1];

static inline bool is_held(const struct region *region) { return region->claim == service_thread; }

/* These keep the first failure. */
bool work_failed(struct work *work, const char *why, uint32_t result);
bool out_of_host_memory(struct work *work);
bool keeper_did(struct work *work, const char *why_not);
bool cuda_did(struct work *work, int result);

/* Makes the context current, and lists the chunks of the held regions that it moves. Call
 * `work_leave` whatever this returns. */
bool work_enter(struct work *work, struct context *context);
bool work_leave(struct work *work);

/* Waits until the GPU has done all that was asked. */
bool work_finish(struct work *work);

/* Has the GPU fill in `found`. Only with `size_up` can it say that a chunk is worth packing. */
bool survey(struct work *work, struct moves moves, bool size_up);

/* Starts a kernel of 256 threads a block. */
bool launch(struct work *work, void *kernel, unsigned width, unsigned height, void **arguments);
