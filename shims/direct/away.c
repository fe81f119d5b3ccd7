#include "direct/away.h"

#include "keepers/ram.h"

static struct {
    struct away_table *table;
    size_t table_length;
    _Alignas(8) char patches[MIB];
    size_t patches_length;
} image;

static bool is_away(const struct region *region) { return is_held(region) && !is_ready(region); }

/* The search begins behind `near`, where the next piece of an allocation mostly is. */
static const struct region *away_at(uint64_t address, const struct region *near) {
    size_t count = (size_t)(regions_end() - regions_begin());
    for (size_t i = 1, from = (size_t)(near - regions_begin()); i <= count; i++) {
        const struct region *region = regions_begin() + (from + i) % count;
        if (is_away(region) && address - region->address < region->length) return region;
    }
    return NULL;
}

/* The piece of the same allocation that comes next, if it is away too. */
static const struct region *next_piece(const struct region *region) {
    uint64_t end = region->address + region->length;
    return end - region->whole_address < region->whole_length ? away_at(end, region) : NULL;
}

static bool follows_another(const struct region *region) {
    return region->whole_address && region->address != region->whole_address &&
           away_at(region->address - 1, region);
}

/* Readers see allocations, not our pieces, so the table has its own copy of their chunks. */
static bool make_table(void) {
    size_t count = 0, chunks = 0;
    EACH_REGION(region) if (is_away(region)) count++, chunks += chunks_in(region);
    image.table_length =
        sizeof *image.table + count * sizeof(struct away_region) + chunks * sizeof(struct chunk);
    if (!(image.table = map_zeros(image.table_length))) return false;
    struct away_region *row = (void *)(image.table + 1);
    struct chunk *next = (void *)(row + count);
    EACH_REGION(region) {
        if (!is_away(region) || follows_another(region)) continue;
        *row = (struct away_region){region->address, 0, (uintptr_t)next};
        for (const struct region *piece = region; piece; piece = next_piece(piece)) {
            row->length += piece->length;
            next = mempcpy(next, piece->chunks, chunks_in(piece) * sizeof *next);
        }
        row++;
        image.table->regions++;
    }
    return true;
}

const void *away_describe(const struct keeper *keeper) {
    if (!image.table && !make_table()) return NULL;
    *image.table = (struct away_table){AWAY_TABLE_VERSION, image.table->regions,
                                       keeper == &ram_keeper ? (uintptr_t)ram_base() : 0,
                                       (uintptr_t)image.patches, image.patches_length};
    return image.table;
}

void away_changed(void) {
    struct away_table *table = image.table;
    image.table = NULL;
    unmap(table, image.table_length);
}

/* Where it begins, if all of it is within one allocation and is away. */
static const struct region *region_holding(const struct patch *patch) {
    const struct region *first = away_at(patch->gpu_address, regions_begin()), *last = first;
    while (last && last->address + last->length - patch->gpu_address < patch->length)
        last = next_piece(last);
    return last ? first : NULL;
}

static size_t room_of(const struct patch *patch) {
    return sizeof *patch + round_up(patch->length, 8);
}
static int nibble(char digit) { return digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10; }

const char *away_add_patch(const char *order) {
    struct patch patch;
    const char *digits = scan_number(order, &patch.gpu_address);
    size_t count = digits && *digits++ == ':' ? strspn(digits, "0123456789abcdefABCDEF") : 0;
    if (!count || count % 2 || digits[count]) return "the order is malformed";
    patch.length = count / 2;
    if (!region_holding(&patch)) return "those bytes are not within one allocation that is away";
    if (room_of(&patch) > sizeof image.patches - image.patches_length)
        return "it takes at most 1 MiB of edits before a restore";
    char *at = mempcpy(image.patches + image.patches_length, &patch, sizeof patch);
    for (; *digits; digits += 2) *at++ = (char)(nibble(digits[0]) << 4 | nibble(digits[1]));
    image.patches_length += room_of(&patch);
    return NULL;
}

static bool patch_is_for(const struct work *work, const struct patch *patch) {
    EACH_REGION(region) {
        if (is_ours(work, region) && patch->gpu_address - region->address < region->length)
            return true;
    }
    return false;
}

bool away_apply_patches(struct work *work) {
    const struct patch *patch;
    for (size_t at = 0; at < image.patches_length; at += room_of(patch)) {
        patch = (const void *)(image.patches + at);
        if (patch_is_for(work, patch) &&
            !cuda_did(work, cuda.cuMemcpyHtoDAsync_v2(patch->gpu_address, patch + 1, patch->length,
                                                      work->stream)))
            return false;
    }
    return true;
}

void away_forget(void) {
    away_changed();
    image.patches_length = 0;
}
