/* The GPU memory that the direct path knows: one region for each physical allocation. A large
 * cuMemAlloc is backed in pieces, which lie end to end in one reservation, and each is a region. */
#pragma once
#include "base/chunk.h"
#include "direct/claim.h"
#include "direct/cuda.h"

enum { REGION_BITS = 16, MAX_REGIONS = 1 << REGION_BITS };

enum region_kind {
    REGION_FREE,
    REGION_BACKED,  /* a cuMemAlloc of the program's, which we made with the virtual-memory API */
    REGION_MAPPED,  /* the program made it with that API, and has our token for its handle */
    /* Another process's, and the program has our token for it. We know the owner. */
    REGION_IMPORTED,
    /* An import whose owner we do not know, or a multicast object. The program has the driver's own
     * handle, and we only follow how long it lasts. */
    REGION_STRANGE,
    REGION_LENT,    /* the program has freed it, but another process still has it */
    REGION_RETIRED, /* freed, but the service thread has yet to drop its kept chunks */
};

/* Chunks of a region, by their numbers. */
struct stretch {
    uint32_t first, end;
};

/* The atomic members may be read to find a region. All else needs the claim. */
struct region {
    claim claim;
    atomic_int kind;
    _Atomic uint64_t address; /* 0 unless it is the program's own, and mapped in a plain way */
    _Atomic uint64_t length;  /* whole chunks */
    atomic_bool fixed;        /* something else knows its physical memory, so it must not move */
    atomic_bool shared;       /* with other processes, as sharing/ knows */
    atomic_bool syncs_memops;
    /* Of a backed one, also in a process that opened it: the allocation that it is a piece of.
     * Otherwise 0. */
    _Atomic uint64_t whole_address, whole_length;
    uint64_t handle;          /* the driver's; it changes at each refill */
    struct allocation_properties properties;
    struct context *context; /* of a backed one: its owner. Otherwise: the one that moves it */
    uint32_t generation, references; /* of the token */
    uint32_t mappings;               /* see mappings.h */
    struct stretch dead;             /* see dead.h */
    uint64_t dead_in_epoch;

    /* The service thread's own. */
    struct chunk *chunks;        /* what the keeper has of it, or NULL */
    uint8_t access[MAX_DEVICES]; /* as it was mapped */
    struct stretch dropped;      /* what is neither moved nor kept this time */
    uint32_t dirty;              /* chunks that would have to be written, as far as we last saw */
    bool chosen;                 /* for the step that is under way */
    bool surveyed;               /* while choosing */
    bool away;
    bool unfilled; /* a refill failed, and could not unmap it again */
};

/* Every region that has been in use lies in this range. */
struct region *regions_begin(void);
struct region *regions_end(void);
#define EACH_REGION(r) for (struct region *r = regions_begin(); r < regions_end(); r++)

/* Each of these returns a claimed region, or NULL. */
struct region *region_new(enum region_kind kind);
struct region *region_at(uint64_t address);
struct region *region_of_handle(uint64_t handle); /* as the program knows it */

/* Some piece of the allocation that lies at the address, unclaimed, or NULL. */
struct region *region_of_allocation(uint64_t address);

/* Claims for `owner` all that overlap the range, and the other pieces of their allocations. */
void regions_claim_range(uint64_t address, size_t length, const void *owner);

/* It is never moved again, and nor are the other pieces of its allocation. */
void region_fix(struct region *region);

uint64_t region_token(const struct region *region);
bool is_token(uint64_t handle);

static inline size_t chunks_in(const struct region *region) { return region->length / CHUNK_BYTES; }

/* These end the claim. */
static inline void region_leave(struct region *region) { region->claim = NULL; }
void region_retire(struct region *region);
void region_keep_for_peers(struct region *region);

/* Gives it new physical memory at its address, with its `access`. A failure leaves none. */
int region_map(struct region *region);

/* Gives its physical memory back. After a failure it is still mapped. */
int region_unmap(struct region *region);

void regions_forget(void); /* in a forked child */
