/* Large cuMemAlloc allocations, made with the virtual-memory API so that their physical memory can
 * go and come back under the same address. They end as the driver's own would. */
#include <string.h>

#include "base/layout.h"
#include "base/settings.h"
#include "direct/contexts.h"
#include "direct/hooks.h"
#include "direct/mappings.h"

/* For each GPU, a bit for every other one that has been given access to its memory. */
static _Atomic uint32_t peers[MAX_DEVICES];

bool hooks_adopt(void) { return settings.direct && !settings_invalid(); }

/* A park frees whole pieces, so small ones let it free just what is wanted. But each costs the
 * driver about 0.1 ms to make and as much to free. So they grow with the program. */
static uint64_t piece_length(uint64_t allocation) {
    enum { PIECES_IN_A_PROGRAM = 32 };
    uint64_t total = allocation;
    EACH_REGION(region) total += region->address ? region->length : 0;
    uint64_t most = smaller(larger(total / PIECES_IN_A_PROGRAM, 8 * MIB), 512 * MIB);
    uint64_t count = round_up(allocation, most) / most;
    return round_up(round_up(allocation, count) / count, CHUNK_BYTES);
}

/* Leaves it claimed by `owner`. */
static bool add_piece(struct context *context, uint64_t base, uint64_t whole, uint64_t offset,
                      uint64_t length, const void *owner) {
    struct region *region = region_new(REGION_BACKED);
    if (!region) return false;
    region->length = length;
    region->context = context;
    region->properties = (struct allocation_properties){
        .type = ALLOCATION_PINNED,
        .handle_types = context->can_export ? HANDLE_AS_DESCRIPTOR : 0, /* for cuIpcGetMemHandle */
        .location = {LOCATION_DEVICE, context->device}};
    uint32_t devices = peers[context->device] | 1u << context->device;
    for (int device = 0; device < MAX_DEVICES; device++)
        region->access[device] = devices >> device & 1 ? ACCESS_READ_WRITE : 0;
    region->whole_length = whole;
    region->whole_address = base;
    region->address = base + offset;
    if (region_map(region)) return region_retire(region), false;
    region->claim = owner;
    return true;
}

/* Ends the claims of `owner`, which are on the pieces of one allocation. If any stays mapped, so
 * does the reservation. */
static int free_pieces(uint64_t base, uint64_t whole, const void *owner) {
    int failure = 0;
    EACH_REGION(region) {
        if (region->claim != owner) continue;
        if (!failure) failure = cuda.cuMemUnmap(region->address, region->length);
        if (failure) region_leave(region);
        else region_release(region); /* a failure would only leak it */
    }
    if (!failure) cuda.cuMemAddressFree(base, whole);
    return failure;
}

static bool back(struct context *context, uint64_t *address, size_t length) {
    uint64_t base, whole = round_up(length, CHUNK_BYTES), piece = piece_length(whole);
    size_t free, total;
    /* Piece by piece, one that cannot fit would take all the memory from others for a moment. */
    if (piece < whole && (cuda.cuMemGetInfo_v2(&free, &total) || whole > free)) return false;
    if (cuda.cuMemAddressReserve(&base, whole, CHUNK_BYTES, 0, 0)) return false;
    for (uint64_t at = 0; at < whole; at += piece)
        if (!add_piece(context, base, whole, at, smaller(piece, whole - at), &base))
            return free_pieces(base, whole, &base), false;
    EACH_REGION(region) if (region->claim == &base) region_leave(region);
    *address = base;
    return true;
}

int hook_cuMemAlloc_v2(uint64_t *address, size_t length) {
    bool large = address && length >= CHUNK_BYTES && length <= PTRDIFF_MAX;
    struct context *context = large && hooks_adopt() ? context_current() : NULL;
    /* Whatever went wrong, the driver's own answer is the right one. */
    return context && back(context, address, length) ? 0 : cuda.cuMemAlloc_v2(address, length);
}

/* cuMemFree waits for the kernels that may still use the memory, and cuMemUnmap does not. Freeing
 * a decoy waits in just that way. cuCtxSynchronize would ruin a graph capture that is under way. */
void await_kernels(const struct context *context) {
    struct thread_setting before;
    uint64_t decoy;
    if (!cuda_enter(context->handle, &before)) {
        if (cuda.cuMemAlloc_v2(&decoy, CHUNK_BYTES)) cuda.cuCtxSynchronize();
        else cuda.cuMemFree_v2(decoy);
    }
    cuda_leave(&before);
}

/* The claimed region that a free of this address is about, or NULL. */
static struct region *to_be_freed(uint64_t address) {
    return address % CHUNK_BYTES ? NULL : region_at(address);
}

static bool starts_backed(const struct region *region, uint64_t address) {
    return region && region->kind == REGION_BACKED && region->whole_address == address;
}

/* Claims are taken in the order of the list, so that of the first piece is given up beforehand. */
static int free_allocation(struct region *first) {
    uint64_t base = first->whole_address, whole = first->whole_length;
    bool found = false;
    region_leave(first);
    regions_claim_range(base, 1, &base);
    EACH_REGION(region) found |= region->claim == &base;
    return found ? free_pieces(base, whole, &base) : RESULT_INVALID_VALUE;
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
    return free_allocation(region);
}

static int free_in_order(int (*real)(uint64_t, void *), uint64_t address, void *stream,
                         void *meant) {
    struct region *region = to_be_freed(address);
    if (!starts_backed(region, address)) return region_leave_shared(region, real(address, stream));
    int result = cuda.cuStreamSynchronize(meant);
    if (result) return region_leave(region), result;
    return free_allocation(region);
}

void backed_free_all(const struct context *context) {
    EACH_REGION(region) {
        if (region->kind != REGION_BACKED) continue;
        claim_wait(&region->claim, region);
        if (region->kind != REGION_BACKED || region->context != context) {
            region_leave(region);
        } else if (free_allocation(region)) { /* it leaks, but its context is no longer ours */
            claim_wait(&region->claim, region);
            if (region->kind == REGION_BACKED && region->context == context) region_retire(region);
            else region_leave(region);
        }
    }
}

/* The driver would describe the piece. */
int hook_cuMemGetAddressRange_v2(uint64_t *base, size_t *length, uint64_t address) {
    int result = cuda.cuMemGetAddressRange_v2(base, length, address);
    if (result) return result;
    const struct region *region = region_of_allocation(address);
    if (region && base) *base = region->whole_address;
    if (region && length) *length = region->whole_length;
    return 0;
}

int hook_cuMemFreeAsync(uint64_t address, void *stream) {
    return free_in_order(cuda.cuMemFreeAsync, address, stream, stream);
}

int hook_cuMemFreeAsync_ptsz(uint64_t address, void *stream) {
    void *of_this_thread = (void *)2;
    return free_in_order(cuda.cuMemFreeAsync_ptsz, address, stream,
                         stream ? stream : of_this_thread);
}

/* What was opened by a legacy handle on that GPU counts as its memory too. */
static int grant_opened(int device, struct access_right right) {
    int result = 0;
    EACH_MAPPING(mapping) {
        struct region *region = mapping_claim(mapping, mapping->address, 1);
        if (!region) continue;
        bool counts = region->whole_address && mapping->access[device] && !mapping->is_absent;
        if (counts && !result)
            result = cuda.cuMemSetAccess(mapping->address, mapping->length, &right, 1);
        if (counts && !result) mapping_grant(mapping, &right, 1);
        region_leave(region);
    }
    return result;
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
    return result ? result : grant_opened(theirs, right);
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

uint32_t backed_peers_of(int device) { return peers[device]; }

void backed_forget(void) { memset(peers, 0, sizeof peers); }
