#include "store/crc.h"

#include <string.h>

#include "base/sys.h"

static uint32_t table[256];
static bool accelerated;

static uint32_t by_table(uint32_t state, const unsigned char *bytes, size_t length) {
    while (length--) state = table[(state ^ *bytes++) & 0xff] ^ state >> 8;
    return state;
}

enum { STRIDE = 64 };

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

static bool cpu_helps(void) {
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && c & bit_PCLMUL;
}

/* Folds all the strides into the last, which then has the same remainder as the whole. */
__attribute__((target("pclmul"))) static uint32_t by_cpu(uint32_t state, const unsigned char *bytes,
                                                         size_t length) {
    /* x^(512-32) and x^(512+32) modulo the polynomial, reflected. */
    const __m128i factors = _mm_set_epi64x(0x1c6e41596, 0x154442bd4);
    __m128i lanes[STRIDE / 16];
    memcpy(lanes, bytes, STRIDE);
    lanes[0] ^= _mm_cvtsi32_si128((int)state);
    for (size_t at = STRIDE; at < length; at += STRIDE)
#pragma GCC unroll 4
        for (size_t i = 0; i < COUNT(lanes); i++)
            lanes[i] = _mm_clmulepi64_si128(lanes[i], factors, 0x00) ^
                       _mm_clmulepi64_si128(lanes[i], factors, 0x11) ^
                       _mm_loadu_si128((const __m128i *)(bytes + at) + i);
    unsigned char last[STRIDE];
    memcpy(last, lanes, STRIDE);
    return by_table(0, last, STRIDE);
}
#else
static bool cpu_helps(void) { return getauxval(AT_HWCAP) & HWCAP_CRC32; }

static uint32_t by_cpu(uint32_t state, const unsigned char *bytes, size_t length) {
    for (uint64_t word; length; bytes += sizeof word, length -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        __asm__(".arch_extension crc\ncrc32x %w0, %w0, %x1" : "+r"(state) : "r"(word));
    }
    return state;
}
#endif

void crc_prepare(void) {
    accelerated = cpu_helps();
    for (uint32_t byte = 0; byte < COUNT(table); byte++) {
        uint32_t state = byte;
        for (int bit = 0; bit < 8; bit++) state = state >> 1 ^ (state & 1 ? 0xedb88320 : 0);
        table[byte] = state;
    }
}

uint32_t crc_add(uint32_t crc, const void *bytes, size_t length) {
    size_t quick = accelerated ? length - length % STRIDE : 0;
    uint32_t state = quick ? by_cpu(~crc, bytes, quick) : ~crc;
    return ~by_table(state, (const unsigned char *)bytes + quick, length - quick);
}
