/* The direct path's kernels, run on the CPU from the source that the GPU's are compiled from. */
#include "../../shims/direct/kernels.h"

#include "../../shims/base/codec.h"
#include "../../shims/base/digest.h"
#include "gpu.h"

static const char names[][8] = {"survey", "size_up", "pack", "unpack"};
static struct tile tile;

const void *direct_module(const char *image) {
    return strstr(image, ".entry size_up") ? names : NULL;
}

const void *direct_kernel(const void *module, const char *name) {
    for (unsigned i = 0; module == names && i < 4; i++)
        if (!strcmp(name, names[i])) return names[i];
    return NULL;
}

bool is_direct_kernel(const void *kernel) {
    return (uintptr_t)kernel - (uintptr_t)names < sizeof names;
}

static void survey(const struct operation *o) {
    static struct lane_key keys[DIGEST_LANES];
    static uint32_t seed[8];
    if (memcmp(seed, o->more, sizeof seed) || !keys->words[0]) {
        mempcpy(seed, o->more, sizeof seed);
        for (uint32_t lane = 0; lane < DIGEST_LANES; lane++) draw_lane_key(&keys[lane], seed, lane);
    }
    for (struct finding *f = (void *)o->to, *end = f + o->length; f < end; f++)
        for (uint32_t lane = 0; lane < DIGEST_LANES; lane++)
            f->has_data += digest_lane(f->sums, &keys[lane], (const quad *)f->address, lane);
}

static void size_up(const struct operation *o) {
    for (struct finding *f = (void *)o->to, *end = f + o->length; f < end; f++)
        for (unsigned i = 0; f->has_data && i < SIZED_UP_TILES; i++) {
            size_up_tile(&tile, (const char *)f->address + sized_up_tile(i) * TILE_BYTES);
            f->sampled_bits += tile.best >> 16;
        }
}

/* A GPU's blocks run in any order. `more[2]` is how many chunks there are. */
static void pack(const struct operation *o) {
    memset((void *)o->more[1], 0, LONGEST_RUN * sizeof(uint32_t));
    for (size_t chunk = 0, at = 0; chunk < o->more[2]; chunk++, at += PACKED_ROOM)
        for (unsigned i = 0; i < TILES; i++)
            pack_tile(&tile, o->to + at, o->from + at, i * 37 % TILES,
                      (uint32_t *)o->more[0] + chunk);
}

static void unpack(const struct operation *o) {
    for (size_t at = 0; at < o->more[2] * PACKED_ROOM; at += PACKED_ROOM)
        for (unsigned i = 0; i < TILES; i++)
            unpack_tile(&tile, o->to + at, o->from + at, o->length, i);
}

int queue_kernel(const void *kernel, unsigned width, unsigned height, void *stream,
                 void **arguments) {
    struct operation o = {.to = *(char **)arguments[0]};
    if (kernel == names[0]) {
        o.run = survey;
        o.length = *(uint32_t *)arguments[1];
        mempcpy(o.more, arguments[2], sizeof o.more);
    } else if (kernel == names[1]) {
        o.run = size_up;
        o.length = width;
    } else if (kernel == names[2]) {
        o = (struct operation){pack,
                               o.to,
                               *(char **)arguments[1],
                               0,
                               {*(uint64_t *)arguments[2], *(uint64_t *)arguments[3], height}};
        if (!is_pinned(o.to, height * PACKED_ROOM)) abort();
    } else {
        o = (struct operation){
            unpack, o.to, *(char **)arguments[1], *(uint32_t *)arguments[2], {0, 0, height}};
        if (!is_pinned(o.from, (height - 1) * PACKED_ROOM + o.length)) abort();
    }
    return queue(stream, o);
}
