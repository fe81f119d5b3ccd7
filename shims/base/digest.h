/* A chunk's digest is NH, the hash inside UMAC, taken four times under shifted keys. Under a random
 * key, two different chunks agree in all four 64-bit sums with a probability of at most 2^-128.
 *
 * The chunk is dealt out to lanes of 128 bytes. Each lane has a key of its own, which ChaCha20
 * draws from the 256-bit seed. Stores name their chunks by this function: it can never change. */
#pragma once
#include "portable.h"

enum { DIGEST_SLICES = 64, DIGEST_LANES = DIGEST_SLICES * BLOCK_THREADS, LANE_QUADS = 8 };

struct lane_key {
    uint32_t words[4 * LANE_QUADS + 6];
};

PORTABLE uint32_t rotated(uint32_t word, unsigned by) { return word << by | word >> (32 - by); }

PORTABLE void quarter_round(uint32_t x[16], unsigned a, unsigned b, unsigned c, unsigned d) {
    x[d] = rotated(x[d] ^ (x[a] += x[b]), 16);
    x[b] = rotated(x[b] ^ (x[c] += x[d]), 12);
    x[d] = rotated(x[d] ^ (x[a] += x[b]), 8);
    x[b] = rotated(x[b] ^ (x[c] += x[d]), 7);
}

PORTABLE void draw_lane_key(struct lane_key *key, const uint32_t seed[8], uint32_t lane) {
    UNROLLED
    for (unsigned block = 0; block < 3; block++) {
        uint32_t start[16] = {0x61707865, 0x3320646e, 0x79622d32, 0x6b206574}, x[16];
        UNROLLED
        for (unsigned i = 0; i < 8; i++) start[4 + i] = seed[i];
        start[12] = 3 * lane + block;
        UNROLLED
        for (unsigned i = 0; i < 16; i++) x[i] = start[i];
#ifdef __CUDACC__
#pragma unroll 1
#endif
        for (unsigned round = 0; round < 10; round++) {
            UNROLLED
            for (unsigned i = 0; i < 4; i++) quarter_round(x, i, 4 + i, 8 + i, 12 + i);
            UNROLLED
            for (unsigned i = 0; i < 4; i++)
                quarter_round(x, i, 4 + (i + 1) % 4, 8 + (i + 2) % 4, 12 + (i + 3) % 4);
        }
        UNROLLED
        for (unsigned i = 0; i < 16; i++)
            if (16 * block + i < sizeof *key / 4) key->words[16 * block + i] = x[i] + start[i];
    }
}

/* Adds one lane to `sums`, and returns whether any of its bytes is not zero. Neighbouring lanes
 * read neighbouring bytes. */
PORTABLE bool digest_lane(uint64_t sums[4], const struct lane_key *key, const quad *chunk,
                          uint32_t lane) {
    const quad *first =
        chunk + lane / BLOCK_THREADS * BLOCK_THREADS * LANE_QUADS + lane % BLOCK_THREADS;
    uint32_t bits = 0;
    UNROLLED
    for (unsigned i = 0; i < LANE_QUADS; i++) {
        quad data = first[i * BLOCK_THREADS];
        bits |= data.x | data.y | data.z | data.w;
        UNROLLED
        for (unsigned shift = 0; shift < 4; shift++) {
            const uint32_t *k = key->words + 4 * i + 2 * shift;
            sums[shift] += (uint64_t)(data.x + k[0]) * (data.y + k[1]);
            sums[shift] += (uint64_t)(data.z + k[2]) * (data.w + k[3]);
        }
    }
    return bits;
}
