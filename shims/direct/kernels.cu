/* The direct path's kernels. scripts/make-kernels compiles them into kernels.ptx, which is
 * committed and built into the shim, so that users need no nvcc. */
#include "../base/codec.h"
#include "../base/digest.h"
#include "kernels.h"

#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)

struct seed {
    uint32_t words[8];
};

/* The grid is DIGEST_SLICES wide. A thread keeps its lane's key, and goes through the chunks. */
KERNEL survey(finding *findings, uint32_t count, seed key) {
    uint32_t lane = blockIdx.x * BLOCK_THREADS + threadIdx.x, in_warp = threadIdx.x % 32;
    lane_key mine;
    draw_lane_key(&mine, key.words, lane);
    for (uint32_t i = blockIdx.y; i < count; i += gridDim.y) {
        uint64_t sums[4] = {0};
        const quad *chunk = (const quad *)findings[i].address;
        __builtin_assume(__isGlobal(chunk));
        unsigned long long share = __any_sync(~0u, digest_lane(sums, &mine, chunk, lane));
        UNROLLED
        for (unsigned s = 0; s < 4; s++) {
            UNROLLED
            for (unsigned step = 16; step; step /= 2)
                sums[s] += __shfl_xor_sync(~0u, sums[s], step);
            if (in_warp == s) share = sums[s];
        }
        /* Five threads add the four sums and `has_data`, which follows them, in one request. */
        if (in_warp < 5) atomicAdd((unsigned long long *)&findings[i] + 1 + in_warp, share);
    }
}

/* After `survey`. The grid is the findings by SIZED_UP_TILES. */
KERNEL size_up(finding *findings) {
    __shared__ tile work;
    finding *found = &findings[blockIdx.x];
    if (!found->has_data) return;
    size_up_tile(&work, (const char *)found->address + sized_up_tile(blockIdx.y) * TILE_BYTES);
    if (!threadIdx.x) atomicAdd(&found->sampled_bits, work.best >> 16);
}

/* The grids of these two are the tiles by a run of chunks, which lie 2 MiB apart on both sides. */

/* It has a cursor for each chunk, and clears those of the next launch. */
KERNEL pack(char *to, const char *chunks, uint32_t *cursors, uint32_t *next_cursors) {
    __shared__ tile work;
    uint32_t at = blockIdx.y * PACKED_ROOM;
    if (!blockIdx.x && !blockIdx.y && threadIdx.x < LONGEST_RUN) next_cursors[threadIdx.x] = 0;
    pack_tile(&work, to + at, chunks + at, blockIdx.x, cursors + blockIdx.y);
}

/* It reads at most `length` of each. A damaged tile is left as it is, which the check of the
 * digests then finds. */
KERNEL unpack(char *chunks, const char *from, uint32_t length) {
    __shared__ tile work;
    uint32_t at = blockIdx.y * PACKED_ROOM;
    unpack_tile(&work, chunks + at, from + at, length, blockIdx.x);
}
