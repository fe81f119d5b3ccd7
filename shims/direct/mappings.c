#include "direct/mappings.h"

#include <string.h>

static struct {
    struct mapping each[2 * MAX_REGIONS];
    atomic_size_t count;
} mappings;

struct mapping *mappings_begin(void) { return mappings.each; }
struct mapping *mappings_end(void) { return mappings.each + mappings.count; }

struct mapping *mapping_add(struct region *region, uint64_t address, size_t length, size_t offset) {
    for (size_t i = 0; i < COUNT(mappings.each); i++) {
        struct mapping *mapping = &mappings.each[i];
        if (mapping->region ||
            !atomic_compare_exchange_strong(&mapping->region, &(struct region *){NULL}, region))
            continue;
        for (size_t count = mappings.count; count <= i;)
            if (atomic_compare_exchange_weak(&mappings.count, &count, i + 1)) break;
        memset(mapping->access, 0, sizeof mapping->access);
        mapping->of_host.flags = 0;
        mapping->is_absent = false;
        mapping->offset = offset;
        mapping->address = address;
        mapping->length = length;
        region->mappings++;
        return mapping;
    }
    return NULL;
}

void mapping_remove(struct mapping *mapping) {
    mapping->region->mappings--;
    mapping->length = 0;
    mapping->region = NULL;
}

static bool overlaps(const struct mapping *mapping, uint64_t address, size_t length) {
    uint64_t size = mapping->length, first = mapping->address;
    return size && length && (address - first < size || first - address < length);
}

struct region *mapping_claim(struct mapping *mapping, uint64_t address, size_t length) {
    struct region *region = overlaps(mapping, address, length) ? mapping->region : NULL;
    if (!region) return NULL;
    claim_wait(&region->claim, region);
    if (mapping->region == region && overlaps(mapping, address, length)) return region;
    region_leave(region);
    return NULL;
}

void mapping_grant(struct mapping *mapping, const struct access_right *rights, size_t count) {
    for (const struct access_right *right = rights; right < rights + count; right++) {
        if (right->location.type != LOCATION_DEVICE) mapping->of_host = *right;
        else if ((unsigned)right->location.device < MAX_DEVICES)
            mapping->access[right->location.device] = (uint8_t)right->flags;
    }
}

int mappings_give_up(struct region *region) {
    int result = 0;
    EACH_MAPPING(mapping) {
        if (mapping->region != region || mapping->is_absent) continue;
        if ((result = cuda.cuMemUnmap(mapping->address, mapping->length))) return result;
        mapping->is_absent = true;
    }
    if (region->handle && !(result = cuda.cuMemRelease(region->handle))) region->handle = 0;
    return result;
}

static int renew(struct mapping *mapping) {
    struct access_right rights[MAX_DEVICES + 1] = {mapping->of_host};
    size_t count = mapping->of_host.flags ? 1 : 0;
    for (int device = 0; device < MAX_DEVICES; device++)
        if (mapping->access[device])
            rights[count++] =
                (struct access_right){{LOCATION_DEVICE, device}, mapping->access[device]};
    int result = cuda.cuMemMap(mapping->address, mapping->length, mapping->offset,
                               mapping->region->handle, 0);
    if (result) return result;
    mapping->is_absent = false;
    return count ? cuda.cuMemSetAccess(mapping->address, mapping->length, rights, count) : 0;
}

int mappings_renew(const struct region *region) {
    int result = 0;
    EACH_MAPPING(mapping) if (!result && mapping->region == region) result = renew(mapping);
    return result;
}

void mappings_forget(void) {
    memset(mappings.each, 0, mappings.count * sizeof *mappings.each);
    mappings.count = 0;
}
