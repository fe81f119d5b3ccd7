#include "keepers/ram.h"

#include "base/machine.h"
#include "base/pass.h"

#define UNIT (16 * KIB)
#define EXTENT (64 * MIB) /* no chunk crosses one's edge */
#define MOST (1024 * GIB)
/* For the ring, and for chunks that have their place and are not written yet. */
#define RESERVE (192 * MIB)

static struct {
    char *base;
    size_t length;          /* of the mapping: whole extents */
    size_t used, top, next; /* in units: taken; the end of the last; where the search goes on */
    size_t allowance;       /* bytes that may be taken before we look at the free memory again */
    bool writing, has_key;
    struct key key;
    struct copier copier;
    uint64_t taken[MOST / UNIT / 64];
} ram;

char *ram_base(void) { return ram.base; }
size_t ram_used(void) { return ram.used * UNIT; }

static size_t units_of(const struct chunk *chunk) { return round_up(chunk->length, UNIT) / UNIT; }
static bool is_taken(size_t unit) { return ram.taken[unit / 64] >> unit % 64 & 1; }

static void mark(size_t first, size_t count, bool taken) {
    for (size_t unit = first; unit < first + count; unit++)
        ram.taken[unit / 64] ^= 1ull << unit % 64;
    ram.used += taken ? count : -count;
}

static const char *begin(bool writing, struct key *key, const struct resources *resources) {
    if (!ram.has_key && sys(SYS_getrandom, &ram.key, sizeof ram.key, 0) != sizeof ram.key)
        return "the kernel gave no random key for the digests";
    ram.has_key = true;
    ram.writing = writing;
    ram.copier = resources->copier;
    ram.next = ram.allowance = 0;
    *key = ram.key;
    return NULL;
}

static const char *const NO_ROOM = "there is not enough free host memory for the image";

static const char *expect(size_t chunks) {
    /* An extent may leave almost a chunk unused at its end. */
    size_t length = round_up(ram.top * UNIT + chunks * CHUNK_BYTES / 15 * 16 + CHUNK_BYTES, EXTENT);
    if (!chunks || length <= ram.length) return NULL;
    if (length > MOST) return NO_ROOM;
    char *old = ram.base;
    ram.base = NULL; /* a child that is forked meanwhile must not unmap the old address */
    char *base = old ? grow_huge(old, ram.length, length) : map_huge(length);
    ram.base = base ? base : old;
    if (!base) return NO_ROOM;
    ram.length = length;
    return NULL;
}

static bool find(struct chunk *chunk, const struct chunk *before) {
    if (before->encoding < CHUNK_RAW ||
        memcmp(&chunk->digest, &before->digest, sizeof chunk->digest))
        return false;
    *chunk = *before;
    return true;
}

/* A cgroup's limit is met by the OOM killer, not by an error. */
static bool may_take(size_t length) {
    if (ram.allowance < length) {
        uint64_t room = memory_headroom("");
        ram.allowance = room < RESERVE + length ? 0 : larger((room - RESERVE) / 2, length);
    }
    if (ram.allowance < length) return false;
    ram.allowance -= length;
    return true;
}

static bool find_room(size_t count, size_t *first) {
    for (size_t run = 0; ram.next < ram.length / UNIT;) {
        if (ram.next % (EXTENT / UNIT) == 0) run = 0;
        bool all_taken = ram.next % 64 == 0 && ram.taken[ram.next / 64] == UINT64_MAX;
        run = is_taken(ram.next) ? 0 : run + 1;
        ram.next += all_taken ? 64 : 1;
        if (run == count) return *first = ram.next - count, true;
    }
    return false;
}

static void drop(const struct chunk *chunk) { mark(chunk->place / UNIT, units_of(chunk), false); }

static const char *reserve(struct chunk *chunk, const struct chunk *before) {
    size_t count = units_of(chunk), first = before->place / UNIT;
    bool has_place = before->encoding >= CHUNK_RAW;
    if ((!has_place || units_of(before) < count) &&
        (!may_take(count * UNIT) || !find_room(count, &first)))
        return NO_ROOM;
    if (has_place) drop(before);
    mark(first, count, true);
    ram.top = larger(ram.top, first + count);
    chunk->place = first * UNIT;
    return NULL;
}

/* A slot is as large as a core's own cache, so its lines leave that by themselves: evicting them,
 * as the staging path must, would cost a quarter of the speed. Lengths are whole cache lines. */
static bool put_chunk(const struct chunk *chunk, const char *buffer) {
    ram.copier.stream(ram.base + chunk->place, buffer, chunk->length);
    copier_drain();
    return true;
}

static bool get_chunk(const struct chunk *chunk, char *buffer) {
    if (ram.copier.store) ram.copier.store(buffer, ram.base + chunk->place, chunk->length);
    else memcpy(buffer, ram.base + chunk->place, chunk->length);
    return true;
}

/* Gives back the huge pages that no chunk uses any more. */
static const char *end(bool complete) {
    enum { WORDS = HUGE_PAGE / UNIT / 64 };
    static const uint64_t none[WORDS];
    (void)complete;
    if (!ram.writing) return NULL;
    size_t pages = round_up(ram.top * UNIT, HUGE_PAGE) / HUGE_PAGE;
    for (size_t page = 0; page < pages; page++) {
        size_t first = page;
        while (page < pages && !memcmp(ram.taken + page * WORDS, none, sizeof none)) page++;
        if (page > first)
            sys(SYS_madvise, ram.base + first * HUGE_PAGE, (page - first) * HUGE_PAGE,
                MADV_DONTNEED);
    }
    while (ram.top && !is_taken(ram.top - 1)) ram.top--;
    return NULL;
}

static const char *locate(const struct chunk *chunk, struct range *extent) {
    size_t start = chunk->place / EXTENT * EXTENT;
    *extent = (struct range){ram.base + start,
                             smaller(EXTENT, round_up(ram.top * UNIT, HUGE_PAGE) - start)};
    return ram.base + chunk->place;
}

const struct keeper ram_keeper = {
    .begin = begin,
    .find = find,
    .reserve = reserve,
    .put = put_chunk,
    .get = get_chunk,
    .drop = drop,
    .end = end,
    .expect = expect,
    .locate = locate,
};

void ram_release(const struct resources *resources) {
    if (ram.used || !ram.base) return;
    struct range old = {ram.base, ram.length};
    ram.base = NULL;
    ram.length = ram.top = 0;
    sys(SYS_madvise, old.base, old.length, MADV_DONTFORK);
    if (!pass_settle(resources)) unmap(old.base, old.length);
    /* CRIU needs the same threads after a phase as before. */
    else if (resources->traced) pass_now(PASS_UNMAP, old.base, old.length, resources->threads);
    else pass_in_background(PASS_UNMAP, old.base, old.length, resources);
}

void ram_forget(void) {
    unmap(ram.base, ram.length);
    memset(ram.taken, 0, round_up(ram.top, 64) / 8);
    ram.base = NULL;
    ram.length = ram.used = ram.top = 0;
}
