/* Packs 16-bit floats without loss. Stores hold chunks in this format: it can never change.
 *
 * Nearly all the exponents of nearby weights lie in a window of seven. So an exponent becomes a
 * 3-bit code, whose eighth value says that it is in a list of escapes. A fixed rate lets a block of
 * threads do a tile in a few microseconds, straight to or from host memory.
 *
 * A packed chunk is a table of 128 entries, then its tiles in any order. Each value is first
 * rotated left by one bit, which makes its high byte bf16's exponent, or fp16's and 3 more bits.
 * Thread t has the values in words t, t + 256, ... of the tile. A packed tile is rows of 256 words,
 * one word for each thread: 8 rows of low bytes, 3 of code bits, and `spare` of the bits below the
 * exponent. Then come the escapes, by thread, and zeros up to a multiple of 128 bytes. */
#pragma once
#include "portable.h"

enum { TILES = 128, TILE_BYTES = 16384, TILE_WORDS = TILE_BYTES / 4, TILE_ALIGNMENT = 128 };
enum { LOW_ROWS = 8, CODE_ROWS = 3, ESCAPE = 7, FP16_SPARE = 3, STORED_RAW = 255 };
enum { SAMPLES = 4 * BLOCK_THREADS, GROUP = 16 };

struct tile_entry {
    uint32_t offset;
    uint16_t length;
    uint8_t first_exponent, spare; /* `spare` is 0, FP16_SPARE or STORED_RAW */
};

enum { TILE_TABLE_BYTES = TILES * sizeof(struct tile_entry), PACKED_ROOM = TILES * TILE_BYTES };

/* What a block's threads share. */
struct __attribute__((aligned(16))) tile {
    uint32_t plain[TILE_WORDS], packed[TILE_WORDS];
    uint32_t counts[BLOCK_THREADS], groups[GROUP];
    uint32_t best; /* the bits that the samples' high bytes would take, `spare` and the window */
    struct tile_entry entry;
};

PORTABLE void copy_share(void *to, const void *from, uint32_t length, unsigned t) {
    UNROLLED
    for (unsigned i = 0; i < TILE_BYTES / sizeof(quad); i += BLOCK_THREADS)
        if (i + t < length / sizeof(quad)) ((quad *)to)[i + t] = ((const quad *)from)[i + t];
}

PORTABLE uint32_t value_of_thread(const struct tile *tile, unsigned t, unsigned i) {
    uint32_t value = tile->plain[i / 2 * BLOCK_THREADS + t] >> i % 2 * 16 & 0xffff;
    return (value << 1 | value >> 15) & 0xffff;
}

PORTABLE uint32_t *row(struct tile *tile, unsigned number) {
    return tile->packed + number * BLOCK_THREADS;
}

PORTABLE uint32_t escapes_at(unsigned spare) {
    return (LOW_ROWS + CODE_ROWS + spare) * BLOCK_THREADS * 4;
}

PORTABLE uint32_t escape_mask(struct tile *tile, unsigned t) {
    return row(tile, LOW_ROWS)[t] & row(tile, LOW_ROWS + 1)[t] & row(tile, LOW_ROWS + 2)[t];
}

PORTABLE void sum_groups(struct tile *tile, unsigned t) {
    if (t >= GROUP) return;
    uint32_t sum = 0;
    for (unsigned i = 0; i < GROUP; i++) sum += tile->counts[t * GROUP + i];
    tile->groups[t] = sum;
}

PORTABLE uint32_t escapes_before(const struct tile *tile, unsigned t) {
    uint32_t sum = 0;
    for (unsigned i = 0; i < t / GROUP; i++) sum += tile->groups[i];
    for (unsigned i = t / GROUP * GROUP; i < t; i++) sum += tile->counts[i];
    return sum;
}

PORTABLE void load_plain(struct tile *tile, const char *from, unsigned t) {
    copy_share(tile->plain, from, TILE_BYTES, t);
    tile->counts[t] = 0;
    if (!t) tile->best = UINT32_MAX;
}

PORTABLE void sample(struct tile *tile, unsigned t) {
    for (unsigned i = 0; i < SAMPLES / BLOCK_THREADS; i++)
        shared_add(&tile->counts[value_of_thread(tile, t, 9 * i) >> 8], 1);
}

PORTABLE void try_window(struct tile *tile, unsigned first, unsigned spare) {
    uint32_t missed = SAMPLES;
    for (unsigned high = first << spare; high < (first + ESCAPE) << spare && high < 256; high++)
        missed -= tile->counts[high];
    shared_min(&tile->best,
               (SAMPLES * (CODE_ROWS + spare) + 8 * missed) << 16 | spare << 8 | first);
}

PORTABLE void try_windows(struct tile *tile, unsigned t) {
    try_window(tile, t, 0);
    if (t < 256 >> FP16_SPARE) try_window(tile, t, FP16_SPARE);
}

/* Afterwards `best >> 16` is how many bits the high bytes of SAMPLES values would take. */
PORTABLE void size_up_tile(struct tile *tile, const char *from){
    STAGE(load_plain(tile, from, t)) STAGE(sample(tile, t)) STAGE(try_windows(tile, t))}

PORTABLE void split_values(struct tile *tile, unsigned t) {
    unsigned first = tile->best & 0xff, spare = tile->best >> 8 & 0xff;
    uint32_t planes[CODE_ROWS + FP16_SPARE] = {0};
    for (unsigned number = 0; number < LOW_ROWS; number++) {
        uint32_t low = 0;
        UNROLLED
        for (unsigned byte = 0; byte < 4; byte++) {
            unsigned i = 4 * number + byte;
            uint32_t value = value_of_thread(tile, t, i), code = (value >> (8 + spare)) - first;
            uint32_t bits = (code < ESCAPE ? code : (uint32_t)ESCAPE) | value >> 8 << CODE_ROWS;
            low |= (value & 0xff) << 8 * byte;
            UNROLLED
            for (unsigned p = 0; p < CODE_ROWS + FP16_SPARE; p++) planes[p] |= (bits >> p & 1) << i;
        }
        row(tile, number)[t] = low;
    }
    UNROLLED
    for (unsigned p = 0; p < CODE_ROWS + FP16_SPARE; p++)
        if (p < CODE_ROWS + spare) row(tile, LOW_ROWS + p)[t] = planes[p];
    tile->counts[t] = (uint32_t)count_bits(escape_mask(tile, t));
}

PORTABLE void list_escapes(struct tile *tile, uint32_t *cursor, unsigned t) {
    unsigned spare = tile->best >> 8 & 0xff;
    uint8_t *bytes = (uint8_t *)tile->packed;
    uint32_t used = escapes_at(spare) + escapes_before(tile, BLOCK_THREADS);
    uint32_t length = (used + TILE_ALIGNMENT - 1) / TILE_ALIGNMENT * TILE_ALIGNMENT;
    if (length < TILE_BYTES) {
        uint32_t at = escapes_at(spare) + escapes_before(tile, t);
        for (uint32_t mask = escape_mask(tile, t); mask; mask &= mask - 1) {
            unsigned i = (unsigned)count_bits(~mask & (mask - 1));
            bytes[at++] = (uint8_t)(value_of_thread(tile, t, i) >> (8 + spare));
        }
        if (used + t < length) bytes[used + t] = 0;
    } else {
        length = TILE_BYTES;
        spare = STORED_RAW;
    }
    if (t) return;
    tile->entry.offset = TILE_TABLE_BYTES + shared_add(cursor, length);
    tile->entry.length = (uint16_t)length;
    tile->entry.first_exponent = (uint8_t)tile->best;
    tile->entry.spare = (uint8_t)spare;
}

PORTABLE void store_packed(const struct tile *tile, char *to, unsigned number, unsigned t) {
    struct tile_entry entry = tile->entry;
    if (!t) ((struct tile_entry *)to)[number] = entry;
    if (entry.offset + entry.length <= PACKED_ROOM)
        copy_share(to + entry.offset, entry.spare == STORED_RAW ? tile->plain : tile->packed,
                   entry.length, t);
}

/* `cursor` starts at 0 for each chunk. If the table's lengths and the table itself come to more
 * than PACKED_ROOM, some tiles were left out, and the chunk must be kept raw. */
PORTABLE void pack_tile(struct tile *tile, char *to, const char *chunk, unsigned number,
                        uint32_t *cursor) {
    size_up_tile(tile, chunk + number * TILE_BYTES);
    STAGE(split_values(tile, t))
    STAGE(sum_groups(tile, t))
    STAGE(list_escapes(tile, cursor, t))
    STAGE(store_packed(tile, to, number, t))
}

PORTABLE void join_values(struct tile *tile, unsigned t) {
    unsigned first = tile->entry.first_exponent, spare = tile->entry.spare;
    uint32_t planes[CODE_ROWS + FP16_SPARE], at = escapes_at(spare) + escapes_before(tile, t);
    UNROLLED
    for (unsigned p = 0; p < CODE_ROWS + FP16_SPARE; p++)
        planes[p] = p < CODE_ROWS + spare ? row(tile, LOW_ROWS + p)[t] : 0;
    for (unsigned pair = 0; pair < 16; pair++) {
        uint32_t word = 0;
        UNROLLED
        for (unsigned half = 0; half < 2; half++) {
            uint32_t i = 2 * pair + half, bits = 0;
            UNROLLED
            for (unsigned p = 0; p < CODE_ROWS + FP16_SPARE; p++) bits |= (planes[p] >> i & 1) << p;
            uint32_t exponent = first + (bits & ESCAPE);
            if ((bits & ESCAPE) == ESCAPE)
                exponent = ((const uint8_t *)tile->packed)[at++ % TILE_BYTES];
            uint32_t high = (exponent << spare | bits >> CODE_ROWS) & 0xff;
            uint32_t value = high << 8 | (row(tile, i / 4)[t] >> i % 4 * 8 & 0xff);
            word |= ((value >> 1 | value << 15) & 0xffff) << 16 * half;
        }
        tile->plain[pair * BLOCK_THREADS + t] = word;
    }
}

PORTABLE bool is_valid_entry(struct tile_entry entry, uint32_t length) {
    bool raw = entry.spare == STORED_RAW;
    return (raw || entry.spare == 0 || entry.spare == FP16_SPARE) &&
           entry.length >= (raw ? (uint32_t)TILE_BYTES : escapes_at(entry.spare)) &&
           entry.length <= TILE_BYTES && (entry.offset | entry.length) % TILE_ALIGNMENT == 0 &&
           entry.offset <= length && entry.length <= length - entry.offset;
}

PORTABLE void load_entry(struct tile *tile, const char *from, unsigned number, unsigned t) {
    if (!t) tile->entry = ((const struct tile_entry *)from)[number];
}

/* Reads nothing beyond `length`, whatever the bytes are; that must cover the table. */
PORTABLE bool unpack_tile(struct tile *tile, char *chunk, const char *from, uint32_t length,
                          unsigned number) {
    STAGE(load_entry(tile, from, number, t))
    struct tile_entry entry = tile->entry;
    if (!is_valid_entry(entry, length)) return false;
    bool raw = entry.spare == STORED_RAW;
    STAGE(copy_share(raw ? tile->plain : tile->packed, from + entry.offset, entry.length, t))
    if (!raw) {
        STAGE(tile->counts[t] = (uint32_t)count_bits(escape_mask(tile, t)))
        STAGE(sum_groups(tile, t))
        STAGE(join_values(tile, t))
    }
    STAGE(copy_share(chunk + number * TILE_BYTES, tile->plain, TILE_BYTES, t))
    return true;
}
