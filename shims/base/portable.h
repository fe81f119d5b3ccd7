/* Lets the digest and the codec compile both as CUDA and as C, so that the GPU and the CPU run the
 * same source. A block's work is a series of stages; the GPU puts a barrier between them, and the
 * CPU runs each for every thread in turn. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum { BLOCK_THREADS = 256 };

#ifdef __CUDACC__
#define PORTABLE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define STAGE(call)               \
    {                             \
        unsigned t = threadIdx.x; \
        call;                     \
        __syncthreads();          \
    }
typedef uint4 quad;
#define shared_add atomicAdd
#define shared_min atomicMin
#define count_bits __popc
#else
#define PORTABLE static inline
#define UNROLLED
#define STAGE(call) \
    for (unsigned t = 0; t < BLOCK_THREADS; t++) call;
typedef struct __attribute__((may_alias, packed)) {
    uint32_t x, y, z, w;
} quad;
#define count_bits __builtin_popcount

static inline uint32_t shared_add(uint32_t *sum, uint32_t value) { return (*sum += value) - value; }

static inline void shared_min(uint32_t *least, uint32_t value) {
    if (value < *least) *least = value;
}
#endif
