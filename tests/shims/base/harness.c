/* Runs parts of the shim by themselves. The first argument names the exercise. */
#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "staging/pool.h"
#include "base/pass.h"

enum { GUARD = 128, UNTOUCHED = 0xa5 };

static void scramble(char *bytes, size_t length) {
    uint32_t state = (uint32_t)rand();
    while (length--) *bytes++ = (char)((state = state * 1664525 + 1013904223) >> 24);
}

/* The source is exactly as long as the copy, so that a sanitizer sees any read beyond it. */
static void check_copy(size_t length, size_t shift, bool to_staging) {
    size_t from_shift = (size_t)rand() % 64, room = length + shift + 2 * GUARD;
    char *from = malloc(from_shift + length + !length), *to = malloc(room), *wanted = malloc(room);
    scramble(from + from_shift, length);
    memset(to, UNTOUCHED, room);
    memset(wanted, UNTOUCHED, room);
    memcpy(wanted + GUARD + shift, from + from_shift, length);
    pool_copy(to + GUARD + shift, from + from_shift, length, to_staging);
    assert(!memcmp(to, wanted, room));
    free(from), free(to), free(wanted);
}

static void copies(const char *name) {
    static const size_t lengths[] = {0, 1, 63, 64, 65, 4095, 4097, 16383, 16385, 131071};
    struct copier copier = copier_choose(name);
    puts(copier.name);
    /* A CPU without cldemote runs it as a no-op, so both ways of restoring can be tried on any. */
    struct copier cached = copier_with_demotion(copier);
    for (unsigned threads = 1; threads <= 7; threads += 3) {
        pool_open(threads == 4 ? cached : copier, threads);
        for (size_t i = 0; i < COUNT(lengths); i++)
            for (size_t shift = 0; shift < 64; shift += 1 + i)
                check_copy(lengths[i], shift, rand() % 2);
        for (int i = 0; i < 6; i++)
            check_copy((size_t)rand() % (3 * MIB), (size_t)rand() % 64, i % 2);
        pool_close();
    }
}

/* Work is posted, and withdrawn again, just as the workers go to sleep. None may sleep for good. */
static void naps(void) {
    static char from[256 << 10], to[sizeof from];
    for (int round = 0; round < 400; round++) {
        pool_open(copier_choose(""), 12);
        for (int i = 0; i < 12; i++) {
            from[(size_t)rand() % sizeof from]++;
            pool_copy(to, from, sizeof from, true);
            assert(!memcmp(to, from, sizeof from));
            nanosleep(&(struct timespec){0, 200000 + rand() % 150000}, NULL);
        }
        pool_close();
    }
}

static void trimming(void) {
    size_t length = 24 * MIB, resident = 0;
    char *base = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *wanted = calloc(length, 1);
    unsigned char *present = malloc(length / page_size());
    pass_now(PASS_FAULT, base, length, 3);
    for (int i = 0; i < 40; i++) { /* lone bytes, the first and last of pages among them */
        size_t at = (size_t)rand() % length;
        at = i % 3 ? at : i % 2 ? at | (page_size() - 1) : at & -page_size();
        base[at] = wanted[at] = 1;
    }
    pass_now(PASS_TRIM, base, length, 3);
    assert(!mincore(base, length, present));
    for (size_t page = 0; page < length / page_size(); page++) resident += present[page] & 1;
    assert(resident >= 35 && resident < 200 && !memcmp(base, wanted, length));
    free(wanted), free(present);
}

int main(int count, char **words) {
    assert(count > 1);
    srand(1);
    if (!strcmp(words[1], "copies")) copies(words[2]);
    else if (!strcmp(words[1], "naps")) naps();
    else if (!strcmp(words[1], "trimming")) trimming();
    else printf("%u %" PRIu64 "\n", usable_cores(words[2]), memory_headroom(words[2]));
}
