#include "sharing/on_host.h"

#include <string.h>

#include "base/layout.h"
#include "direct/mappings.h"

/* By the region's number. A region has one from when its bytes are safe until all of it is back. */
static char *copies[MAX_REGIONS];

static char **copy_of(const struct region *region) { return &copies[region - regions_begin()]; }

static bool is_exported_on_host(const struct region *region) {
    return region->shared && region->kind != REGION_IMPORTED &&
           region->properties.location.type != LOCATION_DEVICE;
}

/* Through a mapping of our own, since the program may have none that the CPU can use. */
static int copy(const struct region *region, char *bytes, bool out) {
    struct access_right right = {region->properties.location, ACCESS_READ_WRITE};
    uint64_t base;
    int result = cuda.cuMemAddressReserve(&base, region->length, CHUNK_BYTES, 0, 0);
    if (result) return result;
    if (!(result = cuda.cuMemMap(base, region->length, 0, region->handle, 0))) {
        if (!(result = cuda.cuMemSetAccess(base, region->length, &right, 1)))
            memcpy(out ? bytes : (char *)base, out ? (char *)base : bytes, region->length);
        int unmapped = cuda.cuMemUnmap(base, region->length);
        if (unmapped) return unmapped;
    }
    cuda.cuMemAddressFree(base, region->length);
    return result;
}

static int put_aside(struct region *region) {
    if (!*copy_of(region)) {
        char *bytes = map_zeros(region->length);
        int result = bytes ? copy(region, bytes, true) : RESULT_OUT_OF_MEMORY;
        if (result) return unmap(bytes, region->length), result;
        *copy_of(region) = bytes;
    }
    return mappings_give_up(region);
}

static int bring_back(struct region *region) {
    char *bytes = *copy_of(region);
    uint64_t handle;
    int result = bytes ? mappings_give_up(region) : 0; /* what an earlier try has left */
    if (!bytes || result) return result;
    if ((result = cuda.cuMemCreate(&handle, region->length, &region->properties, 0))) return result;
    region->handle = handle;
    if ((result = copy(region, bytes, false)) || (result = mappings_renew(region))) return result;
    *copy_of(region) = NULL;
    unmap(bytes, region->length);
    return 0;
}

static int for_each(int (*move)(struct region *)) {
    struct thread_setting before;
    int result = 0;
    cuda_enter(NULL, &before);
    EACH_REGION(region) if (!result && is_exported_on_host(region)) result = move(region);
    cuda_leave(&before);
    return result;
}

int on_host_put_aside(void) { return for_each(put_aside); }
int on_host_bring_back(void) { return for_each(bring_back); }

void on_host_forget(void) {
    EACH_REGION(region) {
        if (!*copy_of(region)) continue;
        unmap(*copy_of(region), region->length);
        *copy_of(region) = NULL;
    }
}
