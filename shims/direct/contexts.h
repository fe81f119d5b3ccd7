/* The program's contexts, each with our kernels loaded into it. That happens at its first large
 * allocation: compiling PTX loads a library, which could hang inside a phase. */
#pragma once
#include "direct/claim.h"
#include "direct/cuda.h"
#include "direct/kernels.h"

enum { MAX_CONTEXTS = 64, SURVEY_BATCH = 8192 };

/* Our own memory on the GPU. */
struct workspace {
    struct finding findings[SURVEY_BATCH];
    uint32_t cursors[2][LONGEST_RUN]; /* launches take turns with them */
};

struct context {
    claim claim;
    _Atomic(void *) handle; /* NULL: this entry is free */
    atomic_bool usable;     /* set last; the rest does not change while it is */
    uint64_t id;            /* a primary context that is made anew has the handle of the last */
    bool primary;
    bool can_export; /* its GPU's memory, as descriptors */
    int device;
    uint8_t uuid[16];
    void *survey, *size_up, *pack, *unpack;
    uint64_t workspace;
    /* The service thread's own, and the only one from one checkpoint to the next. Copies that run
     * side by side slow each other down. And once a second created stream has run kernels, each
     * kernel of the program's graphs takes 0.2 us longer, until the context is rebuilt. */
    void *stream;
};

extern struct context contexts[MAX_CONTEXTS];
#define EACH_CONTEXT(c) for (struct context *c = contexts; c < contexts + MAX_CONTEXTS; c++)

/* The calling thread's, which is set up if need be. NULL if we cannot work in it. */
struct context *context_current(void);

/* Why the last one could not be set up, or NULL. */
const char *contexts_trouble(void);

/* Whether it has ended, though we may not have seen by which call. */
bool context_has_ended(const struct context *context);

/* Ends the claim on an entry. If its context has `ended`, that frees its allocations. */
void context_settle(struct context *context, bool ended);

/* Settles the primary contexts that have ended. */
void contexts_settle_primaries(void);

void contexts_forget(void); /* in a forked child */
