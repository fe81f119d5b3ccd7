#include "base/copy.h"

#include <string.h>

#include "base/sys.h"

enum { LINE = 64, BATCH = 4096 };

static _Alignas(LINE) char zeros[BATCH];

static void lines_portable(char *to, const char *from, size_t length) { memcpy(to, from, length); }

static const struct copier portable = {.name = "portable", .stream = lines_portable};

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

__attribute__((target("avx512f"))) static void stream_avx512(char *to, const char *from,
                                                             size_t length) {
    for (size_t at = 0; at < length; at += LINE)
        _mm512_stream_si512((void *)(to + at), _mm512_loadu_si512(from + at));
}

__attribute__((target("avx2"))) static void stream_avx2(char *to, const char *from, size_t length) {
    for (size_t at = 0; at < length; at += LINE) {
        __m256i low = _mm256_loadu_si256((const void *)(from + at));
        __m256i high = _mm256_loadu_si256((const void *)(from + at + 32));
        _mm256_stream_si256((void *)(to + at), low);
        _mm256_stream_si256((void *)(to + at + 32), high);
    }
}

/* The hardware's own prefetcher starts again at every page, and a store must fetch its line too. */
__attribute__((target("avx512f"))) static void store_avx512(char *to, const char *from,
                                                            size_t length) {
    for (size_t at = 0; at < length; at += LINE) {
        _mm_prefetch(from + at + BATCH, _MM_HINT_T1);
        _mm_prefetch(to + at + BATCH / 2, _MM_HINT_T1);
        _mm512_store_si512(to + at, _mm512_loadu_si512(from + at));
    }
}

static void evict_demote(const char *from, size_t length) {
    for (size_t at = 0; at < length; at += LINE) /* cldemote (%rax), for older assemblers */
        __asm__ volatile(".byte 0x0f, 0x1c, 0x00" : : "a"(from + at) : "memory");
}

static void evict_flush(const char *from, size_t length) {
    for (size_t at = 0; at < length; at += LINE)
        __asm__ volatile("clflushopt (%0)" : : "r"(from + at) : "memory");
}

/* Non-temporal stores are not ordered by anything else that we do. */
void copier_drain(void) { _mm_sfence(); }

struct copier copier_with_demotion(struct copier copier) {
    copier.store = copier.stream == stream_avx512 ? store_avx512 : lines_portable;
    copier.evict = evict_demote;
    return copier;
}

struct copier copier_choose(const char *name) {
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6, HAS_CLDEMOTE = 1 << 25 };
    unsigned a, b, c, d, saved = 0, features = 0, more = 0;
    if (__get_cpuid(1, &a, &b, &c, &d) && c & bit_OSXSAVE)
        __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    __get_cpuid_count(7, 0, &a, &features, &more, &d);
    bool avx2 = features & bit_AVX2 && (saved & SAVES_YMM) == SAVES_YMM;
    bool avx512 = features & bit_AVX512F && (saved & SAVES_ZMM) == SAVES_ZMM;

    if (!avx2 || !strcmp(name, "portable")) return portable;
    struct copier copier = {.name = "avx2", .stream = stream_avx2};
    if (avx512 && strcmp(name, "avx2"))
        copier = (struct copier){.name = "avx512", .stream = stream_avx512};
    if (features & bit_CLFLUSHOPT) copier.evict = evict_flush;
    return more & HAS_CLDEMOTE ? copier_with_demotion(copier) : copier;
}
#else
void copier_drain(void) {}
struct copier copier_with_demotion(struct copier copier) {
    return copier;
}

struct copier copier_choose(const char *name) {
    (void)name;
    return portable;
}
#endif

/* DMA reads a bounce buffer faster from the shared cache than from memory. */
void copier_copy(const struct copier *copier, char *to, const char *from, size_t length,
                 bool to_staging) {
    size_t head = smaller(-(uintptr_t)to % LINE, length);
    size_t end = length - (length - head) % LINE;
    bool cached = !to_staging && copier->store;
    if (head) memcpy(to, from, head);
    for (size_t at = head, step; at < end; at += step) {
        step = smaller(BATCH, end - at);
        (cached ? copier->store : copier->stream)(to + at, from + at, step);
        if (cached) copier->evict(to + at, step);
        else if (to_staging && copier->evict) copier->evict(from + at, step);
    }
    if (end < length) memcpy(to + end, from + end, length - end);
}

bool pages_are_zero(const char *start, size_t length) {
    for (size_t at = 0; at < length; at += BATCH)
        if (memcmp(start + at, zeros, BATCH)) return false;
    return true;
}

void copier_zero(const struct copier *copier, char *to, size_t length) {
    for (size_t at = 0; at < length; at += BATCH) copier->stream(to + at, zeros, BATCH);
    copier_drain();
}
