/* What a checkpointed process needs of each GPU, and whether that fits. This makes no calls. */
#pragma once
#include "guard/survey.h"

struct needs {
    struct gpu gpus[RM_MAX_GPUS]; /* as they were just before the checkpoint; `held` is the need */
    unsigned count;
    bool estimated;
};

/* What was seen of a checkpoint. */
struct checkpoint {
    struct survey before;
    bool held_nothing;
    bool was_running; /* it came as a toggle, so the process could allocate after the survey */
    uint64_t image;   /* the length of the driver's staging buffer */
    /* What the direct path had taken off each GPU of the survey, at either end. */
    uint64_t away_before[RM_MAX_GPUS], away_after[RM_MAX_GPUS];
};

/* Takes the GPUs on which the survey found the process. If it found it on none, as where the
 * kernel module knows it by another pid, then a lone GPU is taken to hold all that was saved. */
void needs_learn(struct needs *needs, const struct checkpoint *checkpoint);

enum fit { FITS, TOO_BIG, CANNOT_TELL };

struct shortfall {
    uint8_t uuid[UUID_SIZE];
    uint64_t needed, free;
};

/* `command` is the restore, with its device map. `shortfall` is filled in for TOO_BIG. */
enum fit needs_fit(const struct needs *needs, const struct survey *survey, const char *command,
                   struct shortfall *shortfall);
