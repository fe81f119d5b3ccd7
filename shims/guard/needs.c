#include "guard/needs.h"

#include <string.h>

#include "base/layout.h"
#include "base/sys.h"

/* These two are those of checkpoint/admission, so that both checks admit the same restores. */
#define MARGIN (32 * MIB) /* what the driver takes and does not charge to the process */
#define IDLE (16 * MIB)   /* less than any context takes */
/* An image is some 10 MiB longer than what is charged to its process. */
#define IMAGE_SLACK (64 * MIB)

enum { PAIR_COUNT_OFFSET = 12, PAIRS_OFFSET = 16, PAIR_SIZE = 2 * UUID_SIZE };
enum { MAX_PAIRS = (COMMAND_SIZE - PAIRS_OFFSET) / PAIR_SIZE };

/* Raises the needs to `saved` bytes in all. The rest may have gone to any of the GPUs. */
static void cover(struct needs *needs, uint64_t saved) {
    uint64_t counted = 0;
    for (unsigned i = 0; i < needs->count; i++) counted += needs->gpus[i].held;
    if (saved <= counted + IMAGE_SLACK) return;
    needs->estimated = true;
    for (struct gpu *gpu = needs->gpus; gpu < needs->gpus + needs->count; gpu++) {
        uint64_t grown = smaller(saved - counted, gpu->free);
        gpu->held += grown;
        gpu->free -= grown;
    }
}

void needs_learn(struct needs *needs, const struct checkpoint *checkpoint) {
    const struct survey *survey = &checkpoint->before;
    uint64_t saved = checkpoint->image;
    *needs = (struct needs){0};
    for (unsigned i = 0; i < survey->count; i++) {
        saved += checkpoint->away_after[i];
        if (!survey->gpus[i].held) continue;
        needs->gpus[needs->count] = survey->gpus[i];
        needs->gpus[needs->count++].held += checkpoint->away_before[i];
    }
    if (needs->count) {
        if (checkpoint->was_running) cover(needs, saved);
    } else if (survey->count == 1 && checkpoint->image) {
        *needs = (struct needs){{survey->gpus[0]}, 1, .estimated = true};
        needs->gpus[0].held = saved;
    }
}

/* Where the map sends a GPU, or NULL if it does not name it. */
static const uint8_t *mapped_to(const char *command, const uint8_t *uuid) {
    uint32_t count;
    memcpy(&count, command + PAIR_COUNT_OFFSET, sizeof count);
    const uint8_t *pair = (const uint8_t *)command + PAIRS_OFFSET;
    for (uint32_t i = 0; i < count && i < MAX_PAIRS; i++, pair += PAIR_SIZE)
        if (!memcmp(pair, uuid, UUID_SIZE)) return pair + UUID_SIZE;
    return NULL;
}

static const struct gpu *find(const struct survey *survey, const uint8_t *uuid) {
    for (const struct gpu *gpu = survey->gpus; gpu < survey->gpus + survey->count; gpu++)
        if (!memcmp(gpu->uuid, uuid, UUID_SIZE)) return gpu;
    return NULL;
}

static const struct gpu *roomiest(const struct survey *survey) {
    const struct gpu *best = NULL;
    for (const struct gpu *gpu = survey->gpus; gpu < survey->gpus + survey->count; gpu++)
        if (!best || gpu->free > best->free) best = gpu;
    return best;
}

/* A process that was checkpointed with less to spare must not be stranded for lack of it. */
static uint64_t with_margin(const struct gpu *then) {
    return then->held + smaller(MARGIN, then->free);
}

static bool has_room(const struct gpu *now, const struct gpu *then) {
    /* A process that filled a card by itself cannot hope for more than an empty one. */
    bool idle = now->free + IDLE > now->total;
    return with_margin(then) <= now->free + (idle ? 2 * MARGIN : 0);
}

enum fit needs_fit(const struct needs *needs, const struct survey *survey, const char *command,
                   struct shortfall *shortfall) {
    enum fit fit = FITS;
    for (const struct gpu *then = needs->gpus; then < needs->gpus + needs->count; then++) {
        const uint8_t *moved = mapped_to(command, then->uuid);
        const struct gpu *now = find(survey, moved ? moved : then->uuid);
        /* Woken on another machine without a map, it gets whichever GPU the driver chooses. */
        if (!now && !moved && !*survey->failure && !survey->asleep) {
            now = roomiest(survey);
            if (survey->count > 1) fit = CANNOT_TELL;
        }
        if (!now) {
            fit = CANNOT_TELL;
        } else if (!has_room(now, then)) {
            *shortfall = (struct shortfall){.needed = with_margin(then), .free = now->free};
            memcpy(shortfall->uuid, now->uuid, UUID_SIZE);
            return TOO_BIG;
        }
    }
    return fit;
}
