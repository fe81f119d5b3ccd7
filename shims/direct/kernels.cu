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

/* A block for each tile. It clears the cursor of the next launch into the same slot. */
KERNEL pack(char *to, const char *chunk, uint32_t *cursor, uint32_t *next_cursor) {
    __shared__ tile work;
    if (!blockIdx.x && !threadIdx.x) *next_cursor = 0;
    pack_tile(&work, to, chunk, blockIdx.x, cursor);
}

/* A damaged tile is left as it is, which the check of the digests then finds. */
KERNEL unpack(char *chunk, const char *from, uint32_t length) {
    __shared__ tile work;
    unpack_tile(&work, chunk, from, length, blockIdx.x);
}
