/* What the shim and its kernels share. */
#pragma once
#include "../base/codec.h"

enum { LONGEST_RUN = 4 };    /* of chunks in one copy or launch */
enum { SIZED_UP_TILES = 4 }; /* of each chunk, to tell whether packing it would pay */

PORTABLE unsigned sized_up_tile(unsigned i) { return (2 * i + 1) * TILES / (2 * SIZED_UP_TILES); }

/* One chunk's line in a survey. The host sets the address and zeros the rest. */
struct finding {
    uint64_t address;
    uint64_t sums[4];
    uint64_t has_data;
    uint32_t sampled_bits; /* that the high bytes of the sized-up tiles' samples would take */
    uint32_t unused[3];
};
