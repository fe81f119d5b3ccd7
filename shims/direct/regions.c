#include "direct/regions.h"

#include <string.h>

enum { MARK_SHIFT = 48 };
/* No handle of the driver's has these top bits, and no address. */
#define TOKEN_MARK 0xc5c0ull

static struct {
    struct region each[MAX_REGIONS];
    atomic_size_t count;
    atomic_bool has_had_strange;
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
        region->fixed = region->shared = region->syncs_memops = false;
        region->context = NULL;
        region->dead = (struct stretch){0};
        region->dirty = 0;
        region->references = 1;
        if (kind == REGION_STRANGE) regions.has_had_strange = true;
        region->kind = kind;
        return region;
    }
    return NULL;
}

static bool overlaps(const struct region *region, uint64_t address, size_t length, bool whole) {
    uint64_t first = region->address, size = region->length;
    uint64_t whole_address = first && whole ? region->whole_address : 0;
    if (whole_address) first = whole_address, size = region->whole_length;
    return first && length && (address - first < size || first - address < length);
}

static bool claim_if_overlapping(struct region *region, uint64_t address, size_t length, bool whole,
                                 const void *owner) {
    if (!overlaps(region, address, length, whole)) return false;
    claim_wait(&region->claim, owner);
    if (overlaps(region, address, length, whole)) return true;
    region_leave(region);
    return false;
}

struct region *region_at(uint64_t address) {
    EACH_REGION(region) if (claim_if_overlapping(region, address, 1, false, region)) return region;
    return NULL;
}

void regions_claim_range(uint64_t address, size_t length, const void *owner) {
    EACH_REGION(region) claim_if_overlapping(region, address, length, true, owner);
}

void region_fix(struct region *region) {
    uint64_t whole = region->whole_address;
    region->fixed = true;
    if (whole) EACH_REGION(piece) if (piece->whole_address == whole) piece->fixed = true;
}

uint64_t region_token(const struct region *region) {
    return TOKEN_MARK << MARK_SHIFT | (uint64_t)region->generation << REGION_BITS |
           (uint64_t)(region - regions.each);
}

bool is_token(uint64_t handle) { return handle >> MARK_SHIFT == TOKEN_MARK; }

static bool has_handle(const struct region *region, uint64_t handle) {
    if (!region->references) return false;
    if (region->kind == REGION_STRANGE) return region->handle == handle;
    return (region->kind == REGION_MAPPED || region->kind == REGION_IMPORTED) &&
           region_token(region) == handle;
}

static bool claim_if_it_has(struct region *region, uint64_t handle) {
    claim_wait(&region->claim, region);
    return has_handle(region, handle) || (region_leave(region), false);
}

struct region *region_of_handle(uint64_t handle) {
    struct region *named = &regions.each[handle % MAX_REGIONS];
    if (is_token(handle)) return claim_if_it_has(named, handle) ? named : NULL;
    if (!regions.has_had_strange) return NULL;
    EACH_REGION(region) {
        if (region->kind == REGION_STRANGE && claim_if_it_has(region, handle)) return region;
    }
    return NULL;
}

struct region *region_of_allocation(uint64_t address) {
    EACH_REGION(region) {
        uint64_t first = region->whole_address;
        if (first && address - first < region->whole_length && first == region->whole_address)
            return region;
    }
    return NULL;
}

static void end_as(struct region *region, enum region_kind kind) {
    region->address = region->whole_address = region->whole_length = 0;
    region->generation++;
    region->kind = kind;
    region_leave(region);
}

void region_retire(struct region *region) {
    region->shared = false;
    end_as(region, region->chunks ? REGION_RETIRED : REGION_FREE);
}

void region_keep_for_peers(struct region *region) { end_as(region, REGION_LENT); }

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
