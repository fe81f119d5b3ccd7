#include "storing/staged.h"

#include <errno.h>

#include "base/machine.h"
#include "base/parallel.h"
#include "base/pass.h"
#include "staging/buffer.h"
#include "store/chunks.h"
#include "store/image.h"
#include "store/trouble.h"

/* These threads mostly wait for the disk. */
enum { MIN_THREADS = 8 };

static struct {
    bool away;
    char *base;
    size_t count;          /* of whole chunks; the rest of the buffer stays in memory */
    struct entry *entries; /* one for each */
    struct key_table *table;
    atomic_long maps_left;
    void (*job)(struct entry *entry, char *bytes);
} staged;

static bool visit(void *unused, size_t index, unsigned thread) {
    (void)unused, (void)thread;
    if (in_trouble()) return false;
    staged.job(&staged.entries[index], staged.base + index * CHUNK_BYTES);
    return true;
}

static void for_each_chunk(void (*job)(struct entry *, char *), const struct resources *resources) {
    staged.job = job;
    in_parallel(staged.count, (unsigned)larger(resources->threads, MIN_THREADS), visit, NULL);
}

static long empty_buffer(void) {
    return sys(SYS_mmap, staged.base, staged.count * CHUNK_BYTES, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}

static void drop_entries(void) {
    unmap(staged.entries, staged.count * sizeof *staged.entries);
    staged.entries = NULL;
    staged.away = false;
}

static void store_chunk(struct entry *entry, char *bytes) {
    if (pages_are_zero(bytes, CHUNK_BYTES)) {
        entry->encoding = CHUNK_ZEROS;
        return;
    }
    chunk_digest(staged.table, bytes, &entry->digest);
    bool found = chunks_find(entry);
    if (!found) *entry = (struct entry){entry->digest, CHUNK_BYTES, CHUNK_RAW};
    if (found || chunks_write(entry, bytes)) image_add(entry, !found);
}

bool staged_evict(const struct resources *resources) {
    struct range live = staging_live();
    struct key key;
    if (staged.away || !live.base || live.length < CHUNK_BYTES) return true;
    if (!image_begin(true, &key, resources)) return false;
    staged.base = live.base;
    staged.count = live.length / CHUNK_BYTES;
    staged.entries = map_zeros(staged.count * sizeof *staged.entries);
    if (staged.entries && (staged.table = key_table_new(&key))) {
        for_each_chunk(store_chunk, resources);
        key_table_free(staged.table);
    } else {
        trouble("cannot list the chunks", "", -ENOMEM);
    }
    if (!(staged.away = image_end(true))) {
        drop_entries();
        return false;
    }
    staging_surrender(staged.count * CHUNK_BYTES);
    empty_buffer();
    return true;
}

static void place_chunk(struct entry *entry, char *bytes) {
    if (entry->encoding != CHUNK_ZEROS) chunks_place(entry, bytes, staged.maps_left-- > 0);
}

/* The program and the driver need their share of the kernel's limit. A chunk between two of zeros
 * takes two mappings. */
static long maps_to_spare(void) {
    char text[32];
    uint64_t limit = 65530, gaps = 0;
    if (read_file("/proc/sys/vm/max_map_count", text, sizeof text)) scan_number(text, &limit);
    for (size_t i = 1; i < staged.count; i++)
        gaps += staged.entries[i].encoding == CHUNK_ZEROS &&
                staged.entries[i - 1].encoding != CHUNK_ZEROS;
    return (long)(limit * 2 / 3) - (long)smaller(gaps, limit / 3);
}

bool staged_recall(const struct resources *resources) {
    struct key key;
    size_t length = staged_away();
    if (!length) return true;
    if (!image_begin(false, &key, resources)) return false;
    long emptied = empty_buffer();
    if (failed(emptied)) trouble("cannot map the staging buffer", "", emptied);
    share_huge_zeros(staged.base, length);
    staged.maps_left = maps_to_spare();
    for_each_chunk(place_chunk, resources);
    if (!image_end(true)) {
        empty_buffer();
        return false;
    }
    pass_now(PASS_READ, staged.base, length, resources->threads);
    drop_entries();
    return true;
}

size_t staged_away(void) {
    if (staged.away && staging_live().base != staged.base) drop_entries(); /* it was unmapped */
    return staged.away ? staged.count * CHUNK_BYTES : 0;
}

void staged_forget(void) {
    staged.entries = NULL;
    staged.away = false;
}
