/* One pass over a large buffer, shared between threads. One pass runs at a time. */
#pragma once
#include "base/path.h"

enum pass_job {
    PASS_FAULT, /* fault it in, leaving its content as it is */
    PASS_SPARE, /* the same, then let the kernel take its pages if it needs them */
    PASS_CLEAR, /* zero it, and likewise */
    PASS_READ,  /* map the shared page of zeros wherever a page is absent */
    PASS_TRIM,  /* drop runs of pages that hold only zeros */
    PASS_UNMAP,
};

/* Starts the job on a quarter of the cores, to go on beside the running program. The pass before
 * must be finished. */
void pass_in_background(enum pass_job job, char *base, size_t length,
                        const struct resources *resources);

/* Finishes such a job. False if its threads are frozen. */
bool pass_settle(const struct resources *resources);

/* Finishes the pass before, and then does any job but PASS_CLEAR. If that pass is frozen, the job
 * is not done. */
void pass_now(enum pass_job job, char *base, size_t length, unsigned threads);

bool pass_busy(void);
uint64_t pass_duration_ns(void); /* of the last one that was done */
void pass_forget(void);          /* in a forked child */
