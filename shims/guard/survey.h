/* Asks the kernel module about the GPUs, as a client of our own. That needs no CUDA context, takes
 * no libc lock, and leaves neither a descriptor nor an object behind. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "guard/rm_abi.h"

enum { UUID_SIZE = 16, REASON_ROOM = 120 };

struct gpu {
    uint8_t uuid[UUID_SIZE];
    uint64_t total, free;
    uint64_t held; /* by this process, as NVML would list it; 0 unless asked for */
};

struct survey {
    struct gpu gpus[RM_MAX_GPUS]; /* those that this process may open */
    unsigned count;
    /* GPUs that nobody has open, without persistence mode. They are empty, and are not woken to
     * learn their UUIDs: that takes seconds, and the driver would have to do it again. */
    unsigned asleep;
    char failure[REASON_ROOM]; /* the first call that failed, and how; a GPU may be missing then */
};

void survey_gpus(struct survey *survey, bool with_held);
