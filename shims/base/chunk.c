#include "base/chunk.h"

#include <string.h>

#include "base/codec.h"
#include "base/digest.h"

_Static_assert(PACKED_ROOM == CHUNK_BYTES, "the tiles make up a chunk");
_Static_assert(DIGEST_LANES *LANE_QUADS * sizeof(quad) == CHUNK_BYTES, "so do the lanes");

struct key_table {
    struct lane_key lanes[DIGEST_LANES];
};

struct key_table *key_table_new(const struct key *key) {
    struct key_table *table = map_zeros(sizeof *table);
    for (uint32_t lane = 0; table && lane < DIGEST_LANES; lane++)
        draw_lane_key(&table->lanes[lane], key->words, lane);
    return table;
}

void key_table_free(struct key_table *table) { unmap(table, sizeof *table); }

bool chunk_digest(const struct key_table *table, const char *bytes, struct digest *digest) {
    struct digest sums = {0};
    bool has_data = false;
    for (uint32_t lane = 0; lane < DIGEST_LANES; lane++)
        has_data |= digest_lane(sums.words, &table->lanes[lane], (const quad *)bytes, lane);
    *digest = sums;
    return has_data;
}

bool chunk_unpack(char *to, const char *packed, size_t length) {
    struct tile tile;
    if (length < TILE_TABLE_BYTES || length > CHUNK_BYTES) return false;
    memset(&tile, 0, sizeof tile); /* a damaged tile may name escapes that it does not have */
    for (unsigned number = 0; number < TILES; number++)
        if (!unpack_tile(&tile, to, packed, (uint32_t)length, number)) return false;
    return true;
}

/* For reading an image from Python. */
EXPORT int ckptscope_unpack(char *to, const char *packed, size_t length) {
    return chunk_unpack(to, packed, length);
}
