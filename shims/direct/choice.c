/* A region's price is what would have to cross the link for it, out and back. What we remember of
 * it gives an estimate, and a survey makes that exact. Only the regions that look cheapest are
 * surveyed, until those that look cheapest have all been. */
#include "direct/choice.h"

#include <string.h>

/* Prices are rounded, so that among like regions the oldest go first. Those are mostly weights,
 * which the host's copy will still match the next time. */
enum { STEPS_PER_CROSSING = 8, DEAREST = 3 * STEPS_PER_CROSSING + 1 };
/* If the estimates were wrong this often, all the rest is surveyed at once. */
enum { MOST_ROUNDS = 3 };

static bool is_on_gpu(const struct work *work, const struct region *region) {
    return is_ours(work, region) && is_ready(region);
}

static unsigned price_of(const struct region *region) {
    uint64_t live = region->length - dropped_bytes(region);
    uint64_t crossing = 2 * smaller(region->dirty * CHUNK_BYTES, live);
    for (size_t i = 0; i < chunks_in(region); i++)
        if (!is_dropped(region, i) && region->chunks[i].encoding >= CHUNK_RAW)
            crossing += CHUNK_BYTES;
    uint64_t steps = round_up(crossing * STEPS_PER_CROSSING, region->length) / region->length;
    /* Zeros cross no link, but unlike what is dropped they are surveyed on both ways. */
    return (unsigned)steps + (live == region->length);
}

static void choose_cheapest(struct work *work, uint64_t needed) {
    uint64_t offered[DEAREST + 1] = {0};
    unsigned limit = 0;
    EACH_REGION(region) if (is_on_gpu(work, region)) offered[price_of(region)] += region->length;
    for (; limit < DEAREST && offered[limit] < needed; limit++) needed -= offered[limit];
    EACH_REGION(region) {
        if (!is_on_gpu(work, region)) continue;
        unsigned price = price_of(region);
        region->chosen = price < limit || (price == limit && needed);
        if (price == limit) needed -= smaller(needed, region->length);
    }
}

static bool is_unsure(const struct region *region) { return region->chosen && !region->surveyed; }

/* Returns how many regions it has surveyed, or -1. */
static long make_sure(struct work *work) {
    long count = 0;
    work_list(work, is_unsure);
    if (!survey(work, work->moves, false)) return -1;
    EACH_REGION(region) {
        if (!is_ours(work, region) || !is_unsure(region)) continue;
        region->surveyed = true;
        region->dirty = 0;
        count++;
    }
    for (struct move *move = work->moves.each; move < work->moves.each + work->moves.count; move++)
        if (move->found.encoding == CHUNK_ZEROS) work_keep_zeros(work, move->kept);
        else if (move->kept->encoding < CHUNK_RAW ||
                 memcmp(&move->kept->digest, &move->found.digest, sizeof move->found.digest))
            move->region->dirty++;
    return count;
}

/* Each context gives up the same part of what it has. */
static uint64_t still_needed(const struct work *work) {
    uint64_t all = 0, ours = 0, away = 0;
    EACH_REGION(region) {
        if (!is_held(region)) continue;
        all += chunks_in(region);
        if (is_ours(work, region)) ours += chunks_in(region);
        if (is_ours(work, region) && !is_on_gpu(work, region)) away += chunks_in(region);
    }
    if (work->wanted >= all * CHUNK_BYTES) return EVERYTHING;
    uint64_t share = round_up(round_up(work->wanted, CHUNK_BYTES) / CHUNK_BYTES * ours, all) / all;
    return (share - smaller(away, share)) * CHUNK_BYTES;
}

bool choose(struct work *work) {
    uint64_t needed = still_needed(work);
    EACH_REGION(region) if (is_ours(work, region)) region->chosen = region->surveyed = false;
    for (long round = 0, surveyed = 1; surveyed; round++) {
        choose_cheapest(work, round == MOST_ROUNDS ? EVERYTHING : needed);
        if (needed == EVERYTHING) break;
        if ((surveyed = make_sure(work)) < 0) return false;
        surveyed += round == MOST_ROUNDS;
    }
    work_list(work, is_chosen);
    return true;
}
