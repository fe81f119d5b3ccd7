#include "keepers/store.h"

#include "store/chunks.h"
#include "store/image.h"
#include "store/trouble.h"

bool keeper_reads_through_cache;

static struct entry entry_of(const struct chunk *chunk) {
    return (struct entry){chunk->digest, chunk->length, chunk->encoding};
}

static const char *begin(bool writing, struct key *key, const struct resources *resources) {
    return image_begin(writing, key, resources) ? NULL : trouble_text();
}

static bool find(struct chunk *chunk, const struct chunk *before) {
    (void)before;
    struct entry entry = {.digest = chunk->digest};
    if (!chunks_find(&entry) || !image_add(&entry, false)) return false;
    *chunk = (struct chunk){entry.digest, 0, entry.length, entry.encoding};
    return true;
}

/* A chunk's digest is its place. */
static const char *reserve(struct chunk *chunk, const struct chunk *before) {
    (void)before;
    chunk->place = 0;
    return NULL;
}

static bool put_chunk(const struct chunk *chunk, const char *buffer) {
    struct entry entry = entry_of(chunk);
    return !in_trouble() && chunks_write(&entry, buffer) && image_add(&entry, true);
}

static bool get_chunk(const struct chunk *chunk, char *buffer) {
    struct entry entry = entry_of(chunk);
    return chunks_read(&entry, buffer, keeper_reads_through_cache);
}

/* Others may need it too. Only `snapshot rm`, which reads every manifest, removes chunks. */
static void drop(const struct chunk *chunk) { (void)chunk; }

static const char *end(bool complete) { return image_end(complete) ? NULL : trouble_text(); }

const struct keeper keeper_of_store = {
    .begin = begin,
    .find = find,
    .reserve = reserve,
    .put = put_chunk,
    .get = get_chunk,
    .drop = drop,
    .end = end,
};

const struct keeper *store_keeper(void) { return *image_folder() ? &keeper_of_store : NULL; }
