/* The unit in which GPU memory is compared, packed and kept. */
#pragma once
#include "base/sys.h"

#define CHUNK_BYTES (2 * MIB)

enum encoding { CHUNK_ABSENT, CHUNK_ZEROS, CHUNK_RAW, CHUNK_PACKED };

struct key {
    uint32_t words[8];
};

/* Of a chunk's 2 MiB as the GPU holds them. Under a random key, two different chunks have the same
 * one with a probability of at most 2^-128. */
struct digest {
    uint64_t words[4];
};

struct chunk {
    struct digest digest;
    uint64_t place;  /* where its keeper has it; for the keeper alone to read */
    uint32_t length; /* as it is kept: at most CHUNK_BYTES */
    uint32_t encoding;
};

/* The same work as the GPU's, on the CPU. Any thread may call these, raw ones too. */

/* The key, spread out for `chunk_digest`, or NULL without memory. */
struct key_table *key_table_new(const struct key *key);
void key_table_free(struct key_table *table);

/* Returns whether any of the CHUNK_BYTES is not zero. */
bool chunk_digest(const struct key_table *table, const char *bytes, struct digest *digest);

/* Writes CHUNK_BYTES. False if `packed` is not a packed chunk of that length. */
bool chunk_unpack(char *to, const char *packed, size_t length);
