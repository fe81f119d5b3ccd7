/* Large cuMemAlloc allocations, made with the virtual-memory API so that their physical memory can
 * go and come back under the same address. They end as the driver's own would. */
#include <string.h>

#include "base/layout.h"
#include "base/settings.h"
#include "direct/contexts.h"
#include "direct/hooks.h"

/* For each GPU, a bit for every other one that has been given access to its memory. */
static _Atomic uint32_t peers[MAX_DEVICES];

bool hooks_adopt(void) { return settings.direct && !settings_invalid(); }

static bool back(struct context *context, uint64_t *address, size_t length) {
    uint64_t base;
    struct region *region = region_new(REGION_BACKED);
    if (!region) return false;
    region->length = round_up(length, CHUNK_BYTES);
    region->context = context;
    region->properties = (struct allocation_properties){
        .type = ALLOCATION_PINNED, .location = {LOCATION_DEVICE, context->device}};
    uint32_t devices = peers[context->device] | 1u << context->device;
    for (int device = 0; device < MAX_DEVICES; device++)
        region->access[device] = devices >> device & 1 ? ACCESS_READ_WRITE : 0;
    if (!cuda.cuMemAddressReserve(&base, region->length, CHUNK_BYTES, 0, 0)) {
        region->address = base;
        if (!region_map(region)) {
            region_leave(region);
            *address = base;
            return true;
        }
        cuda.cuMemAddressFree(base, region->length);
    }
    region_retire(region);
    return false;
}

int hook_cuMemAlloc_v2(uint64_t *address, size_t length) {
    bool large = address && length >= CHUNK_BYTES && length <= PTRDIFF_MAX;
    struct context *context = large && hooks_adopt() ? context_current() : NULL;
    /* Whatever went wrong, the driver's own answer is the right one. */
    return context && back(context, address, length) ? 0 : cuda.cuMemAlloc_v2(address, length);
}

/* cuMemFree waits for the kernels that may still use the memory, and cuMemUnmap does not. Freeing
 * a decoy waits in just that way. cuCtxSynchronize would ruin a graph capture that is under way. */
static void await_kernels(const struct context *context) {
    struct thread_setting before;
    uint64_t decoy;
    if (!cuda_enter(context->handle, &before)) {
        if (cuda.cuMemAlloc_v2(&decoy, CHUNK_BYTES)) cuda.cuCtxSynchronize();
        else cuda.cuMemFree_v2(decoy);
    }
    cuda_leave(&before);
}

static int free_region(struct region *region) {
    int result = region_unmap(region);
    if (result) return region_leave(region), result;
    cuda.cuMemAddressFree(region->address, region->length);
    region_retire(region);
    return 0;
}

/* The claimed region that a free of this address is about, or NULL. */
static struct region *to_be_freed(uint64_t address) {
    return address % CHUNK_BYTES ? NULL : region_at(address);
}

static bool starts_backed(const struct region *region, uint64_t address) {
    return region && region->kind == REGION_BACKED && region->address == address;
}

int hook_cuMemFree_v2(uint64_t address) {
    struct region *region = to_be_freed(address);
    if (!starts_backed(region, address))
        return region_leave_shared(region, cuda.cuMemFree_v2(address));
    uint32_t others = peers[region->context->device];
    EACH_CONTEXT(context) {
        if (context == region->context || (context->usable && others >> context->device & 1))
            await_kernels(context);
    }
    return free_region(region);
}

static int free_in_order(int (*real)(uint64_t, void *), uint64_t address, void *stream,
                         void *meant) {
    struct region *region = to_be_freed(address);
    if (!starts_backed(region, address)) return region_leave_shared(region, real(address, stream));
    int result = cuda.cuStreamSynchronize(meant);
    if (result) return region_leave(region), result;
    return free_region(region);
}

int hook_cuMemFreeAsync(uint64_t address, void *stream) {
    return free_in_order(cuda.cuMemFreeAsync, address, stream, stream);
}

int hook_cuMemFreeAsync_ptsz(uint64_t address, void *stream) {
    void *of_this_thread = (void *)2;
    return free_in_order(cuda.cuMemFreeAsync_ptsz, address, stream,
                         stream ? stream : of_this_thread);
}

int hook_cuCtxEnablePeerAccess(void *peer, unsigned flags) {
    struct thread_setting before;
    int result = cuda.cuCtxEnablePeerAccess(peer, flags), ours, theirs;
    if (result || cuda.cuCtxGetDevice(&ours)) return result;
    bool known = !cuda_enter(peer, &before) && !cuda.cuCtxGetDevice(&theirs);
    cuda_leave(&before);
    if (!known || ours >= MAX_DEVICES || theirs >= MAX_DEVICES) return 0;
    if (hooks_adopt()) context_current(); /* so that a free waits for this context's kernels too */
    peers[theirs] |= 1u << ours;
    struct access_right right = {{LOCATION_DEVICE, ours}, ACCESS_READ_WRITE};
    EACH_REGION(region) {
        claim_wait(&region->claim, region);
        if (!result && region->kind == REGION_BACKED && region->context->device == theirs)
            result = cuda.cuMemSetAccess(region->address, region->length, &right, 1);
        region_leave(region);
    }
    return result;
}

/* The claimed entry for that context, or with NULL for the device's primary one. */
static struct context *may_end(const void *handle, int device) {
    EACH_CONTEXT(context) {
        const void *found = context->handle;
        if (!found || (handle ? found != handle : !context->primary || context->device != device))
            continue;
        claim_wait(&context->claim, context);
        if (context->handle == found) return context;
        context->claim = NULL;
    }
    return NULL;
}

static int destroy(int (*real)(void *), void *handle) {
    struct context *context = handle ? may_end(handle, 0) : NULL;
    int result = real(handle);
    context_settle(context, !result);
    return result;
}

int hook_cuCtxDestroy(void *handle) { return destroy(cuda.cuCtxDestroy, handle); }
int hook_cuCtxDestroy_v2(void *handle) { return destroy(cuda.cuCtxDestroy_v2, handle); }

/* The last detach destroys the context, which then is no longer the current one. */
int hook_cuCtxDetach(void *handle) {
    struct context *context = handle ? may_end(handle, 0) : NULL;
    void *current = NULL;
    int result = cuda.cuCtxDetach(handle);
    context_settle(context, !result && (cuda.cuCtxGetCurrent(&current) || current != handle));
    return result;
}

static int end_primary(int (*real)(int), int device, bool always) {
    struct context *context = may_end(NULL, device);
    unsigned flags;
    int result = real(device), active = 1;
    if (!context) return result;
    /* If another thread retains it at once, it is active again, but as another context. */
    if (!result && !always) cuda.cuDevicePrimaryCtxGetState(device, &flags, &active);
    context_settle(context, !result && (always || !active || context_has_ended(context)));
    return result;
}

int hook_cuDevicePrimaryCtxRelease(int device) {
    return end_primary(cuda.cuDevicePrimaryCtxRelease, device, false);
}

int hook_cuDevicePrimaryCtxRelease_v2(int device) {
    return end_primary(cuda.cuDevicePrimaryCtxRelease_v2, device, false);
}

int hook_cuDevicePrimaryCtxReset(int device) {
    return end_primary(cuda.cuDevicePrimaryCtxReset, device, true);
}

int hook_cuDevicePrimaryCtxReset_v2(int device) {
    return end_primary(cuda.cuDevicePrimaryCtxReset_v2, device, true);
}

/* A green context may hold the last reference to the primary one. */
int hook_cuGreenCtxDestroy(void *green) {
    int result = cuda.cuGreenCtxDestroy(green);
    contexts_settle_primaries();
    return result;
}

void backed_forget(void) { memset(peers, 0, sizeof peers); }
