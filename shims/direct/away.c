#include "direct/away.h"

#include "keepers/ram.h"

static struct {
    struct away_table *table;
    size_t table_length;
    _Alignas(8) char patches[MIB];
    size_t patches_length;
} image;

const void *away_describe(const struct keeper *keeper) {
    size_t count = 0;
    EACH_REGION(region) count += is_held(region);
    if (!image.table) {
        image.table_length = sizeof *image.table + count * sizeof(struct away_region);
        if (!(image.table = map_zeros(image.table_length))) return NULL;
    }
    *image.table = (struct away_table){AWAY_TABLE_VERSION, (uint32_t)count,
                                       keeper == &ram_keeper ? (uintptr_t)ram_base() : 0,
                                       (uintptr_t)image.patches, image.patches_length};
    struct away_region *next = (void *)(image.table + 1);
    EACH_REGION(region) {
        if (is_held(region))
            *next++ =
                (struct away_region){region->address, region->length, (uintptr_t)region->chunks};
    }
    return image.table;
}

static struct region *region_holding(const struct patch *patch) {
    EACH_REGION(region) {
        if (!is_held(region)) continue;
        uint64_t offset = patch->gpu_address - region->address;
        if (offset < region->length && patch->length <= region->length - offset) return region;
    }
    return NULL;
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

bool away_apply_patches(struct work *work) {
    const struct patch *patch;
    for (size_t at = 0; at < image.patches_length; at += room_of(patch)) {
        patch = (const void *)(image.patches + at);
        if (region_holding(patch)->context == work->context &&
            !cuda_did(work, cuda.cuMemcpyHtoDAsync_v2(patch->gpu_address, patch + 1, patch->length,
                                                      work->stream)))
            return false;
    }
    return true;
}

void away_forget(void) {
    struct away_table *table = image.table;
    image.table = NULL;
    unmap(table, image.table_length);
    image.patches_length = 0;
}
