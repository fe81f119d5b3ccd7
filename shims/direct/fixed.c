/* Calls by which another device comes to know a region's physical memory. After one of
 * them the region stays where it is, and is left to the driver. */
#include "base/layout.h"
#include "base/text.h"
#include "direct/hooks.h"

static _Atomic(const char *) refused_call;

const char *hooks_refused_call(void) { return refused_call; }

static void explain(const char *call) {
    const char *none = NULL;
    char buffer[256];
    struct text line = TEXT(buffer);
    if (!atomic_compare_exchange_strong(&refused_call, &none, call)) return;
    put(&line, "ckptscope: ");
    put(&line, call);
    put(&line,
        " failed on memory that the direct path backs with the virtual-memory API. If the "
        "program needs that call, start it without --direct (CKPTSCOPE_DIRECT=0).\n");
    sys(SYS_write, 2, buffer, line.length);
}

/* Ends the claims that `owner` took for a call that gave `result`. */
static int after_sharing(const void *owner, const char *call, int result) {
    EACH_REGION(region) {
        if (region->claim != owner) continue;
        if (result && region->kind == REGION_BACKED) explain(call);
        region_leave_shared(region, result);
    }
    return result;
}

#define SHARE_RANGE(address, length, call, ...)      \
    (regions_claim_range(address, length, &address), \
     after_sharing(&address, #call, cuda.call(__VA_ARGS__)))

int hook_cuMemGetHandleForAddressRange(void *handle, uint64_t address, size_t length, int type,
                                       uint64_t flags) {
    return SHARE_RANGE(address, length, cuMemGetHandleForAddressRange, handle, address, length,
                       type, flags);
}

int hook_cuMulticastBindAddr(uint64_t group, size_t at, uint64_t address, size_t length,
                             uint64_t flags) {
    return SHARE_RANGE(address, length, cuMulticastBindAddr, group, at, address, length, flags);
}

int hook_cuMulticastBindAddr_v2(uint64_t group, int device, size_t at, uint64_t address,
                                size_t length, uint64_t flags) {
    return SHARE_RANGE(address, length, cuMulticastBindAddr_v2, group, device, at, address, length,
                       flags);
}

/* Turns a token into the driver's handle, and returns its claimed region. A stale token becomes
 * the null handle, which the driver refuses. */
static struct region *resolve(uint64_t *handle) {
    if (!is_token(*handle)) return NULL;
    struct region *region = region_of_handle(*handle);
    *handle = region ? region->handle : 0;
    return region;
}

uint64_t hooks_vet_argument(uint64_t argument) {
    struct region *region = is_token(argument) ? region_of_handle(argument) : region_at(argument);
    if (region && is_token(argument)) argument = region->handle;
    region_leave_shared(region, 0);
    return argument;
}

int hook_cuMulticastBindMem(uint64_t group, size_t at, uint64_t handle, size_t offset,
                            size_t length, uint64_t flags) {
    struct region *region = resolve(&handle);
    return region_leave_shared(region,
                               cuda.cuMulticastBindMem(group, at, handle, offset, length, flags));
}

int hook_cuMulticastBindMem_v2(uint64_t group, int device, size_t at, uint64_t handle,
                               size_t offset, size_t length, uint64_t flags) {
    struct region *region = resolve(&handle);
    return region_leave_shared(
        region, cuda.cuMulticastBindMem_v2(group, device, at, handle, offset, length, flags));
}
