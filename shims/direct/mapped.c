/* Memory that the program maps itself. The driver's handle changes at each refill, so the program
 * gets a token in its place. We keep the handle for as long as the token or the mapping lasts. */
#include "base/layout.h"
#include "direct/contexts.h"
#include "direct/hooks.h"

static bool is_plain(size_t length, const struct allocation_properties *properties) {
    return length % CHUNK_BYTES == 0 && properties->type == ALLOCATION_PINNED &&
           properties->location.type == LOCATION_DEVICE && !properties->compression &&
           !properties->usage && (unsigned)properties->location.device < MAX_DEVICES;
}

int hook_cuMemCreate(uint64_t *handle, size_t length,
                     const struct allocation_properties *properties, uint64_t flags) {
    int result = cuda.cuMemCreate(handle, length, properties, flags);
    if (result || flags || !hooks_adopt() || !is_plain(length, properties)) return result;
    context_current(); /* to move it, some context on its GPU must have our kernels */
    struct region *region = region_new(REGION_MAPPED);
    if (!region) return 0;
    region->length = length;
    region->properties = *properties;
    region->handle = *handle;
    *handle = region_token(region);
    region_leave(region);
    return 0;
}

static int leave_or_release(struct region *region) {
    if (region->references || region->address) return region_leave(region), 0;
    int result = cuda.cuMemRelease(region->handle);
    region_retire(region);
    return result;
}

int region_leave_shared(struct region *region, int result) {
    if (!region) return result;
    if (!result) region_fix(region);
    /* From here on, its mappings are the driver's affair. */
    if (!result && region->kind == REGION_MAPPED) region->address = 0;
    leave_or_release(region);
    return result;
}

int hook_cuMemRelease(uint64_t handle) {
    if (!is_token(handle)) return cuda.cuMemRelease(handle);
    struct region *region = region_of_token(handle);
    if (!region) return RESULT_INVALID_VALUE;
    region->references--;
    return leave_or_release(region);
}

int hook_cuMemMap(uint64_t address, size_t length, size_t offset, uint64_t handle, uint64_t flags) {
    if (!is_token(handle)) return cuda.cuMemMap(address, length, offset, handle, flags);
    struct region *region = region_of_token(handle);
    if (!region) return RESULT_INVALID_VALUE;
    int result = cuda.cuMemMap(address, length, offset, region->handle, flags);
    bool simple =
        !region->fixed && !region->address && !offset && !flags && length == region->length;
    if (!simple) return region_leave_shared(region, result);
    if (!result) region->address = address;
    region_leave(region);
    return result;
}

int hook_cuMemUnmap(uint64_t address, size_t length) {
    const void *owner = &address;
    int result = 0;
    regions_claim_range(address, length, owner);
    EACH_REGION(region) {
        if (region->claim == owner && region->kind == REGION_BACKED) result = RESULT_INVALID_VALUE;
    }
    if (!result) result = cuda.cuMemUnmap(address, length);
    EACH_REGION(region) {
        if (region->claim != owner) continue;
        if (!result) region->address = 0;
        leave_or_release(region);
    }
    return result;
}

/* Access must not be withdrawn while a kernel of ours is copying ahead. */
int hook_cuMemSetAccess(uint64_t address, size_t length, const struct access_right *rights,
                        size_t count) {
    regions_claim_range(address, length, &address);
    int result = cuda.cuMemSetAccess(address, length, rights, count);
    EACH_REGION(region) if (region->claim == &address) region_leave(region);
    return result;
}

int hook_cuMemRetainAllocationHandle(uint64_t *handle, uint64_t address) {
    struct region *region = handle ? region_at(address) : NULL;
    if (!region) return cuda.cuMemRetainAllocationHandle(handle, address);
    bool mapped = region->kind == REGION_MAPPED; /* memory from cuMemAlloc has no handle */
    if (mapped) {
        region->references++;
        *handle = region_token(region);
    }
    region_leave(region);
    return mapped ? 0 : RESULT_INVALID_VALUE;
}

int hook_cuMemGetAllocationPropertiesFromHandle(struct allocation_properties *properties,
                                                uint64_t handle) {
    if (!is_token(handle)) return cuda.cuMemGetAllocationPropertiesFromHandle(properties, handle);
    struct region *region = region_of_token(handle);
    if (!region) return RESULT_INVALID_VALUE;
    int result = cuda.cuMemGetAllocationPropertiesFromHandle(properties, region->handle);
    region_leave(region);
    return result;
}
