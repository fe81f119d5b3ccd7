/* A place that keeps the chunks of the direct path while they are off the GPU. */
#pragma once
#include "base/chunk.h"
#include "base/path.h"

/* Only the service thread calls these, unless noted. Chunks of zeros never reach a keeper. A
 * function that returns text returns NULL, or why it failed. */
struct keeper {
    /* Before chunks are written or read. Sets the key that their digests are made with. */
    const char *(*begin)(bool writing, struct key *key, const struct resources *resources);
    /* Whether it has the chunk with this digest already, and can be relied on for it. If so, it
     * fills in the rest. `before` is what it was last given for that address, perhaps absent.
     * Raw workers call this, several at once. */
    bool (*find)(struct chunk *chunk, const struct chunk *before);
    /* Sets the place of a chunk that is about to be put. It takes over that of `before`. */
    const char *(*reserve)(struct chunk *chunk, const struct chunk *before);
    /* Raw workers call these two, several at once. The buffer is page-aligned and has room for
     * CHUNK_BYTES. After a restore, the GPU checks every chunk against its digest. */
    bool (*put)(const struct chunk *chunk, const char *buffer);
    bool (*get)(const struct chunk *chunk, char *buffer);
    /* The chunk is no longer needed. */
    void (*drop)(const struct chunk *chunk);
    /* After every `begin` that succeeded. If writing was `complete`, success means that all that
     * was found or put is safe: the GPU's memory is given up next. */
    const char *(*end)(bool complete);
    /* May be NULL. At most this many more chunks are about to be reserved, and none is being put.
     */
    const char *(*expect)(size_t chunks);
    /* May be NULL. Where the chunk is in this process's memory, for the GPU to read in place.
     * `extent` gets the range around it that is worth pinning at once; no two of them overlap. */
    const char *(*locate)(const struct chunk *chunk, struct range *extent);
};
