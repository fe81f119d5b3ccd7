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
    uint64_t held;     /* by the process that was asked about, as NVML would list it */
    uint64_t imported; /* by that process, from the process that holds it */
};

struct survey {
    struct gpu gpus[RM_MAX_GPUS]; /* those that this process may open */
    unsigned count;
    /* GPUs that nobody has open, without persistence mode. They are empty, and are not woken to
     * learn their UUIDs: that takes seconds, and the driver would have to do it again. */
    unsigned asleep;
    char failure[REASON_ROOM]; /* the first call that failed, and how; a GPU may be missing then */
};

/* `pid` is the process to ask about, or 0. */
void survey_gpus(struct survey *survey, uint32_t pid);

enum { MAX_NEIGHBOURS = 256 };

/* The other processes that own or have imported memory on the GPUs where one process has some. */
struct neighbours {
    struct neighbour {
        uint32_t pid;
        uint64_t held, imported;
    } each[MAX_NEIGHBOURS];
    unsigned count;
};

/* As `survey_gpus`. Processes in a pid namespace that we cannot see are missing. */
void survey_neighbours(struct survey *survey, uint32_t pid, struct neighbours *neighbours);

/* Sums over all the GPUs. */
uint64_t survey_held(const struct survey *survey);
uint64_t survey_imported(const struct survey *survey);
