/* The store without a driver, for test_store_parts.py.
 *
 *   crc                             prints the CRC of stdin at each of many lengths
 *   cycle DIR SEED CHUNKS STEP HOW  stores a buffer and brings it back. The STEPth call that
 * changes the disk is met by HOW: "kill" or "full". It prints the calls fuzz DIR ROUNDS damages a
 * chunk's file in many ways, and reads it */
#include <assert.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "staging/buffer.h"
#include "store/chunks.h"
#include "store/crc.h"
#include "store/folder.h"
#include "store/image.h"
#include "storing/staged.h"
#include "store/trouble.h"

#undef raw_syscall

static struct range live;
static atomic_long calls, changes;
static long fatal_change;
static bool kills, surrendered;
static char trail[1 << 16]; /* a letter for each change */

struct range staging_live(void) {
    return live;
}
void staging_surrender(size_t length) { surrendered = length > 0; }
bool staging_settle(const struct resources *resources) { return resources != NULL; }

static char letter_of(long number, long flags) {
    if (number == SYS_openat) return flags & O_CREAT ? 'o' : 0;
    if (number == SYS_renameat || number == SYS_renameat2) return 'n';
    if (number == SYS_fsync) return 'd';
    return number == SYS_mkdirat     ? 'm'
           : number == SYS_write     ? 'w'
           : number == SYS_fdatasync ? 's'
                                     : 0;
}

long watched_syscall(long number, long a, long b, long c, long d, long e, long f) {
    char letter = letter_of(number, c);
    calls += number != SYS_sched_yield;
    if (letter) {
        long change = ++changes;
        assert(!surrendered);
        trail[change - 1] = letter;
        if (change == fatal_change && kills) sys(SYS_kill, sys(SYS_getpid), SIGKILL);
        if (change == fatal_change) return -ENOSPC;
    }
    return raw_syscall(number, a, b, c, d, e, f);
}

static int crc(void) {
    static char bytes[5000];
    size_t length = fread(bytes, 1, sizeof bytes, stdin);
    crc_prepare();
    for (size_t at = 0; at <= length; at += 7)
        printf("%u ", crc_add(crc_add(0, bytes, at / 3), bytes + at / 3, at - at / 3));
    return 0;
}

/* Each chunk is zeros but for one word. Buffers of different seeds share their first chunk. */
static void fill(char *base, size_t chunks, long seed) {
    for (size_t i = 0; i < chunks; i++) ((long *)(base + i * CHUNK_BYTES))[i] = i ? seed : -1;
}

static int cycle(const char *folder, long seed, size_t chunks) {
    struct resources resources = resources_now();
    live = (struct range){map_zeros((chunks + 1) * CHUNK_BYTES), (chunks + 1) * CHUNK_BYTES};
    char *expected = map_zeros(live.length);
    fill(live.base, chunks, seed);
    fill(expected, chunks, seed);
    image_choose(folder);
    bool stored = staged_evict(&resources);
    printf("%s %ld %s\n", trail, calls, stored ? "stored" : trouble_text());
    assert(stored == surrendered && (!stored || pages_are_zero(live.base, live.length)));
    assert(staged_recall(&resources) && !memcmp(live.base, expected, live.length));
    return 0;
}

static void rewrite(const char *path, const char *bytes, size_t length) {
    unlink(path);
    FILE *file = fopen(path, "w");
    assert(fwrite(bytes, 1, length, file) == length && !fclose(file));
}

static size_t below(size_t bound) { return (size_t)random() % bound; }

/* Half of the damage comes with a right checksum, so that it gets past the first check. */
static int fuzz(const char *folder, int rounds) {
    enum { LENGTH = 3 * STORE_BLOCK - 5, SIZE = 3 * STORE_BLOCK + sizeof(struct trailer) };
    static char good[SIZE], bad[2 * SIZE];
    struct entry entry = {{{1, 2, 3, 4}}, LENGTH, CHUNK_PACKED};
    struct key key;
    char path[1024], *buffer = aligned_alloc(STORE_BLOCK, CHUNK_BYTES);
    struct text text = TEXT(path);
    put(&text, folder);
    put(&text, "/chunks/");
    put_hex(&text, &entry.digest, sizeof entry.digest);
    put(&text, ".packed");
    for (size_t i = 0; i < LENGTH; i++) bad[i] = (char)(i % 4 < 2 ? random() % 32 : 0);
    assert(folder_open(folder, &key) && chunks_write(&entry, bad));
    assert(fread(good, 1, SIZE, fopen(path, "r")) == SIZE);
    struct entry raw = {{{5}}, CHUNK_BYTES, CHUNK_RAW};
    char *placed = map_zeros(CHUNK_BYTES); /* as when the process may have no more mappings */
    memset(buffer, 7, CHUNK_BYTES);
    assert(chunks_write(&raw, buffer) && chunks_place(&raw, placed, false));
    assert(!memcmp(placed, buffer, CHUNK_BYTES));
    int taken = 0;
    for (int round = 0; round < rounds; round++) {
        size_t size = round % 5 ? SIZE : below(sizeof bad);
        memcpy(bad, good, SIZE);
        for (size_t n = below(4); n--;)
            bad[round % 3 ? SIZE - 1 - below(sizeof(struct trailer)) : below(SIZE)] ^= 1
                                                                                       << below(8);
        bool resealed = round % 2 && size >= 4, same = size == SIZE && !memcmp(bad, good, SIZE);
        if (resealed) memcpy(bad + size - 4, &(uint32_t){crc_add(0, bad, size - 4)}, 4);
        rewrite(path, bad, size);
        struct entry found = {.digest = entry.digest};
        bool is_there = chunks_find(&found), is_read = chunks_read(&entry, buffer, round % 4);
        assert(!same || (is_there && is_read));
        assert(resealed || ((same || !is_there) && (!is_read || !memcmp(buffer, good, LENGTH))));
        assert(!is_there || round_up(found.length, STORE_BLOCK) + sizeof(struct trailer) == size);
        chunks_place(&entry, buffer, true);
        taken += is_there;
    }
    printf("%d\n", taken);
    return 0;
}

int main(int count, char **words) {
    if (count == 2) return crc();
    if (count == 4) return fuzz(words[2], atoi(words[3]));
    fatal_change = atol(words[5]);
    kills = !strcmp(words[6], "kill");
    return cycle(words[2], atol(words[3]), (size_t)atol(words[4]));
}
