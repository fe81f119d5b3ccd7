/* Moves an image from one keeper to another. Each has its own key, so the CPU digests every chunk
 * twice: to check it, and to name it anew. */
#include "base/parallel.h"
#include "direct/away.h"

/* A thread's two buffers: the chunk as it is kept, and unpacked. */
#define BUFFERS (2 * CHUNK_BYTES)

struct rehousing {
    const struct keeper *from, *to;
    struct key_table *old_key, *new_key;
    struct moves moves;
    char *buffers;
};

static const struct chunk absent;

static bool rename_one(void *what, size_t index, unsigned thread) {
    struct rehousing *r = what;
    struct move *move = &r->moves.each[index];
    char *kept = r->buffers + thread * BUFFERS, *plain = kept;
    struct digest old;
    if (!r->from->get(move->kept, kept)) return false;
    if (move->kept->encoding == CHUNK_PACKED &&
        !chunk_unpack(plain = kept + CHUNK_BYTES, kept, move->kept->length))
        return false;
    chunk_digest(r->old_key, plain, &old);
    if (memcmp(&old, &move->kept->digest, sizeof old)) return false;
    move->found = (struct chunk){.length = move->kept->length, .encoding = move->kept->encoding};
    chunk_digest(r->new_key, plain, &move->found.digest);
    move->skipped = r->to->find(&move->found, &absent);
    return true;
}

static bool copy_one(void *what, size_t index, unsigned thread) {
    struct rehousing *r = what;
    struct move *move = &r->moves.each[index];
    char *buffer = r->buffers + thread * BUFFERS;
    return move->skipped || (r->from->get(move->kept, buffer) && r->to->put(&move->found, buffer));
}

static void list_chunks(struct moves *moves) {
    EACH_REGION(region) {
        for (size_t i = 0; is_held(region) && i < chunks_in(region); i++)
            if (region->chunks[i].encoding >= CHUNK_RAW)
                moves->each[moves->count++].kept = &region->chunks[i];
    }
}

/* `placed` counts the moves that the new keeper has a place for. */
static const char *copy_all(struct rehousing *r, unsigned threads, size_t *placed) {
    const char *why = r->to->expect ? r->to->expect(r->moves.count) : NULL;
    if (!why && !in_parallel(r->moves.count, threads, rename_one, r))
        why = "a chunk of the image is missing or damaged";
    while (!why && *placed < r->moves.count) {
        struct move *move = &r->moves.each[*placed];
        if (move->skipped || !(why = r->to->reserve(&move->found, &absent))) ++*placed;
    }
    if (!why && !in_parallel(r->moves.count, threads, copy_one, r))
        why = "a chunk could not be written to the store";
    return why;
}

static const char *move_between(struct rehousing *r, const struct resources *resources,
                                size_t *placed) {
    struct key old_key, new_key;
    const char *why = r->from->begin(false, &old_key, resources);
    if (why) return why;
    if (!(why = r->to->begin(true, &new_key, resources))) {
        r->old_key = key_table_new(&old_key);
        r->new_key = key_table_new(&new_key);
        why = r->old_key && r->new_key ? copy_all(r, resources->threads, placed)
                                       : "host memory ran out";
        const char *why_not_ended = r->to->end(!why);
        if (!why) why = why_not_ended;
    }
    r->from->end(!why);
    return why;
}

const char *away_move(const struct keeper *from, const struct keeper *to,
                      const struct resources *resources) {
    struct rehousing r = {from, to, .buffers = map_huge(resources->threads * BUFFERS)};
    size_t placed = 0;
    const char *why = "host memory ran out";
    EACH_REGION(region) r.moves.room += is_held(region) ? chunks_in(region) : 0;
    if (r.buffers && (r.moves.each = map_zeros(r.moves.room * sizeof *r.moves.each))) {
        list_chunks(&r.moves);
        why = move_between(&r, resources, &placed);
    }
    for (size_t i = 0; i < placed; i++) {
        struct move *move = &r.moves.each[i];
        if (why) {
            to->drop(&move->found);
        } else {
            from->drop(move->kept);
            *move->kept = move->found;
        }
    }
    unmap(r.moves.each, r.moves.room * sizeof *r.moves.each);
    unmap(r.buffers, resources->threads * BUFFERS);
    key_table_free(r.old_key);
    key_table_free(r.new_key);
    return why;
}
