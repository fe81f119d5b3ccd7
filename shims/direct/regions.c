#include "direct/regions.h"

#include <string.h>

enum { INDEX_BITS = 16, MAX_REGIONS = 1 << INDEX_BITS, MARK_SHIFT = 48 };
/* No handle of the driver's has these top bits, and no address. */
#define TOKEN_MARK 0xc5c0ull

static struct {
    struct region each[MAX_REGIONS];
    atomic_size_t count;
} regions;

struct region *regions_begin(void) {
    return regions.each;
}
struct region *regions_end(void) {
    return regions.each + regions.count;
}

struct region *region_new(enum region_kind kind) {
    for (size_t i = 0; i < MAX_REGIONS; i++) {
        struct region *region = &regions.each[i];
        if (region->kind != REGION_FREE || !claim_try(&region->claim, region)) continue;
        if (region->kind != REGION_FREE) {
            region_leave(region);
            continue;
        }
        for (size_t count = regions.count; count <= i;)
            if (atomic_compare_exchange_weak(&regions.count, &count, i + 1)) break;
        region->fixed = false;
        region->context = NULL;
        region->references = 1;
        region->kind = kind;
        return region;
    }
    return NULL;
}

static bool overlaps(const struct region *region, uint64_t address, size_t length) {
    uint64_t first = region->address;
    return first && length && (address - first < region->length || first - address < length);
}

static bool claim_if_overlapping(struct region *region, uint64_t address, size_t length,
                                 const void *owner) {
    if (!overlaps(region, address, length)) return false;
    claim_wait(&region->claim, owner);
    if (overlaps(region, address, length)) return true;
    region_leave(region);
    return false;
}

struct region *region_at(uint64_t address) {
    EACH_REGION(region) if (claim_if_overlapping(region, address, 1, region)) return region;
    return NULL;
}

void regions_claim_range(uint64_t address, size_t length, const void *owner) {
    EACH_REGION(region) claim_if_overlapping(region, address, length, owner);
}

uint64_t region_token(const struct region *region) {
    return TOKEN_MARK << MARK_SHIFT | (uint64_t)region->generation << INDEX_BITS |
           (uint64_t)(region - regions.each);
}

bool is_token(uint64_t handle) { return handle >> MARK_SHIFT == TOKEN_MARK; }

struct region *region_of_token(uint64_t token) {
    struct region *region = &regions.each[token % MAX_REGIONS];
    claim_wait(&region->claim, region);
    if (region->kind == REGION_MAPPED && region->references && region_token(region) == token)
        return region;
    region_leave(region);
    return NULL;
}

void region_retire(struct region *region) {
    region->address = 0;
    region->generation++;
    region->kind = region->chunks ? REGION_RETIRED : REGION_FREE;
    region_leave(region);
}

int region_map(struct region *region) {
    struct access_right rights[MAX_DEVICES];
    size_t count = 0;
    for (int device = 0; device < MAX_DEVICES; device++)
        if (region->access[device])
            rights[count++] =
                (struct access_right){{LOCATION_DEVICE, device}, region->access[device]};
    int result = cuda.cuMemCreate(&region->handle, region->length, &region->properties, 0);
    if (result) return result;
    if (!(result = cuda.cuMemMap(region->address, region->length, 0, region->handle, 0))) {
        if (!(result = cuda.cuMemSetAccess(region->address, region->length, rights, count)))
            return 0;
        cuda.cuMemUnmap(region->address, region->length);
    }
    cuda.cuMemRelease(region->handle);
    return result;
}

int region_unmap(struct region *region) {
    int result = cuda.cuMemUnmap(region->address, region->length);
    if (!result) cuda.cuMemRelease(region->handle); /* a failure would only leak it */
    return result;
}

void regions_forget(void) {
    EACH_REGION(region) unmap(region->chunks, chunks_in(region) * sizeof *region->chunks);
    memset(regions.each, 0, regions.count * sizeof *regions.each);
    regions.count = 0;
}
