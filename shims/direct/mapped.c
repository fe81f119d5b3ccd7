/* Memory that the program maps itself. The driver's handle changes at each refill, and at each new
 * import, so the program gets a token in its place. We keep the handle for as long as the token or
 * a mapping lasts. */
#include "base/layout.h"
#include "direct/contexts.h"
#include "direct/hooks.h"
#include "direct/mappings.h"
#include "direct/peers.h"

static bool is_plain(size_t length, const struct allocation_properties *properties) {
    return length % CHUNK_BYTES == 0 && properties->type == ALLOCATION_PINNED &&
           properties->location.type == LOCATION_DEVICE && !properties->compression &&
           !properties->usage && (unsigned)properties->location.device < MAX_DEVICES;
}

int hook_cuMemCreate(uint64_t *handle, size_t length,
                     const struct allocation_properties *properties, uint64_t flags) {
    int result = cuda.cuMemCreate(handle, length, properties, flags);
    if (result || flags || !hooks_adopt()) return result;
    bool plain = is_plain(length, properties);
    /* What we cannot move must be followed all the same if it may be shared. But a tile pool's
     * handle is passed inside a struct, where we would not translate a token. */
    if (!plain && (!properties->handle_types || properties->usage)) return 0;
    if (plain) context_current(); /* to move it, some context on its GPU must have our kernels */
    struct region *region = region_new(REGION_MAPPED);
    if (!region) return 0;
    region->length = length;
    region->properties = *properties;
    region->handle = *handle;
    region->fixed = !plain;
    *handle = region_token(region);
    region_leave(region);
    return 0;
}

int region_release(struct region *region) {
    if (region->shared && !peers_let_go(region)) return region_keep_for_peers(region), 0;
    int result = region->handle ? cuda.cuMemRelease(region->handle) : 0;
    region_retire(region);
    return result;
}

static int leave_or_release(struct region *region) {
    if (region->kind != REGION_BACKED && !region->references && !region->mappings)
        return region_release(region);
    return region_leave(region), 0;
}

int region_leave_shared(struct region *region, int result) {
    if (!region) return result;
    if (!result) region_fix(region);
    if (!result && region->kind == REGION_MAPPED) region->address = 0;
    region_leave(region);
    return result;
}

int hook_cuMemRelease(uint64_t handle) {
    struct region *region = region_of_handle(handle);
    if (!region) return is_token(handle) ? RESULT_INVALID_VALUE : cuda.cuMemRelease(handle);
    region->references--;
    return leave_or_release(region);
}

int hook_cuMemMap(uint64_t address, size_t length, size_t offset, uint64_t handle, uint64_t flags) {
    struct region *region = region_of_handle(handle);
    if (!region)
        return is_token(handle) ? RESULT_INVALID_VALUE
                                : cuda.cuMemMap(address, length, offset, handle, flags);
    int result = cuda.cuMemMap(address, length, offset, region->handle, flags);
    if (!result && !mapping_add(region, address, length, offset)) {
        cuda.cuMemUnmap(address, length);
        result = RESULT_OUT_OF_MEMORY;
    }
    if (!result && region->kind == REGION_MAPPED) {
        if (region->fixed || region->mappings > 1 || offset || flags || length != region->length)
            return region_leave_shared(region, 0);
        region->address = address;
    }
    region_leave(region);
    return result;
}

/* Whether the driver has nothing there because the memory was lost with its owner. */
static bool is_lost(uint64_t address) {
    EACH_MAPPING(mapping)
    if (mapping->length && mapping->address == address) return mapping->is_absent;
    return false;
}

int hook_cuMemUnmap(uint64_t address, size_t length) {
    const void *owner = &address;
    int result = 0;
    regions_claim_range(address, length, owner);
    EACH_REGION(region) {
        if (region->claim == owner && region->kind == REGION_BACKED) result = RESULT_INVALID_VALUE;
    }
    if (!result && (result = cuda.cuMemUnmap(address, length)) && is_lost(address)) result = 0;
    EACH_REGION(region) {
        if (region->claim != owner) continue;
        if (!result) region->address = 0;
        region_leave(region);
    }
    if (!result) EACH_MAPPING(mapping) {
            struct region *region = mapping_claim(mapping, address, length);
            if (region) mapping_remove(mapping), leave_or_release(region);
        }
    return result;
}

/* Access must not be withdrawn while a kernel of ours is copying ahead. */
int hook_cuMemSetAccess(uint64_t address, size_t length, const struct access_right *rights,
                        size_t count) {
    regions_claim_range(address, length, &address);
    int result = cuda.cuMemSetAccess(address, length, rights, count);
    EACH_REGION(region) if (region->claim == &address) region_leave(region);
    if (!result) EACH_MAPPING(mapping) {
            struct region *region = mapping_claim(mapping, address, length);
            if (region) mapping_grant(mapping, rights, count), region_leave(region);
        }
    return result;
}

/* Memory from cuMemAlloc has no handle, in the process that made it or in one that opened it. */
int hook_cuMemRetainAllocationHandle(uint64_t *handle, uint64_t address) {
    if (!handle) return cuda.cuMemRetainAllocationHandle(handle, address);
    if (region_of_allocation(address)) return RESULT_INVALID_VALUE;
    EACH_MAPPING(mapping) {
        struct region *region = mapping_claim(mapping, address, 1);
        if (!region) continue;
        region->references++;
        *handle = region->kind == REGION_STRANGE ? region->handle : region_token(region);
        region_leave(region);
        return 0;
    }
    return cuda.cuMemRetainAllocationHandle(handle, address);
}

int hook_cuMemGetAllocationPropertiesFromHandle(struct allocation_properties *properties,
                                                uint64_t handle) {
    if (!is_token(handle)) return cuda.cuMemGetAllocationPropertiesFromHandle(properties, handle);
    struct region *region = region_of_handle(handle);
    if (!region) return RESULT_INVALID_VALUE;
    int result = cuda.cuMemGetAllocationPropertiesFromHandle(properties, region->handle);
    region_leave(region);
    return result;
}
