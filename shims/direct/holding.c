#include "direct/holding.h"

#include <dirent.h>

#include "direct/peers.h"

/* A network card can be given memory without a call that we see. */
static bool may_use_rdma(void) {
    _Alignas(8) char names[4096];
    char to[32];
    bool found = false;
    long folder = sys(SYS_openat, AT_FDCWD, "/proc/self/fd", O_RDONLY | O_CLOEXEC), got;
    if (folder < 0) return true;
    while (!found && (got = sys(SYS_getdents64, folder, names, sizeof names)) > 0)
        for (long at = 0; at < got; at += ((struct dirent64 *)(names + at))->d_reclen) {
            memset(to, 0, sizeof to);
            sys(SYS_readlinkat, folder, ((struct dirent64 *)(names + at))->d_name, to,
                sizeof to - 1);
            found |= !strncmp(to, "/dev/infiniband/", 16) || !strncmp(to, "/dev/gdrdrv", 11) ||
                     !strncmp(to, "/dev/nvidia-fs", 14);
        }
    sys(SYS_close, folder);
    return found;
}

static struct context *mover_of(const struct region *region) {
    EACH_HELD_CONTEXT(context) {
        if (region->kind == REGION_BACKED ? context == region->context
                                          : context->device == region->properties.location.device)
            return context;
    }
    return NULL;
}

/* Whether the result of asking about another GPU's access says that it has none. */
static bool means_no_access(int result) {
    enum { INVALID_DEVICE = 101 };
    return result == RESULT_INVALID_VALUE || result == INVALID_DEVICE ||
           result == RESULT_NOT_SUPPORTED;
}

/* Asking the driver also proves that it is mapped: a kernel of ours that read unmapped memory would
 * ruin the context. */
static bool learn_access(struct region *region, int devices) {
    for (int device = 0; device < MAX_DEVICES; device++) {
        uint64_t flags = 0;
        struct location location = {LOCATION_DEVICE, device};
        int result = device < devices ? cuda.cuMemGetAccess(&flags, &location, region->address) : 0;
        if (result && !means_no_access(result)) return false; /* a refill could lock a peer out */
        region->access[device] = result ? 0 : (uint8_t)flags;
    }
    return region->access[region->properties.location.device] == ACCESS_READ_WRITE;
}

static bool can_move(struct region *region, int devices, int *rdma) {
    if ((region->kind != REGION_BACKED && region->kind != REGION_MAPPED) || !region->address ||
        region->fixed || (region->shared && !peers_allow_moves()))
        return false;
    if (region->properties.rdma_capable && *rdma < 0) *rdma = may_use_rdma();
    struct context *context = mover_of(region);
    if (!context || (region->properties.rdma_capable && *rdma) || !learn_access(region, devices))
        return false;
    region->context = context;
    if (!region->chunks) region->chunks = map_zeros(chunks_in(region) * sizeof *region->chunks);
    return region->chunks;
}

uint64_t hold_regions(void) {
    struct context *any = NULL;
    EACH_CONTEXT(context) {
        if (!context->usable || !claim_try(&context->claim, service_thread)) continue;
        /* A restore may have taken it to another GPU. */
        if (context->usable && !context_has_ended(context) &&
            !cuda.cuDeviceGetUuid(context->uuid, context->device))
            any = context;
        else context->claim = NULL;
    }
    if (!any) return 0;
    struct thread_setting before;
    uint64_t total = 0;
    int devices = 0, rdma = -1;
    if (!cuda_enter(any->handle, &before) && !cuda.cuDeviceGetCount(&devices) &&
        devices <= MAX_DEVICES)
        EACH_REGION(region) {
            if (!region->address || !claim_try(&region->claim, service_thread)) continue;
            if (can_move(region, devices, &rdma)) total += region->length;
            else region_leave(region);
        }
    cuda_leave(&before);
    return total;
}

uint64_t held_on_gpu(void) {
    uint64_t total = 0;
    EACH_REGION(region) total += is_held(region) && is_ready(region) ? region->length : 0;
    return total;
}

void let_go_of_regions(void) {
    EACH_REGION(region) if (is_held(region)) region_leave(region);
    EACH_HELD_CONTEXT(context) context->claim = NULL;
}

/* The chunks are the service thread's own. The claim only keeps `region_retire` from seeing them
 * as they go; without it the empty list stays, until the next time. */
static void drop_region(struct region *region, const struct keeper *keeper) {
    size_t count = chunks_in(region);
    for (struct chunk *chunk = region->chunks; chunk < region->chunks + count; chunk++) {
        if (chunk->encoding >= CHUNK_RAW) keeper->drop(chunk);
        chunk->encoding = CHUNK_ABSENT;
    }
    if (!claim_try(&region->claim, service_thread)) return;
    struct chunk *chunks = region->chunks;
    region->chunks = NULL;
    unmap(chunks, count * sizeof *chunks);
    if (region->kind == REGION_RETIRED) region->kind = REGION_FREE;
    region_leave(region);
}

void drop_chunks(const struct keeper *keeper, enum dropping which) {
    EACH_REGION(region) {
        bool stays = is_held(region) && (which == OF_THOSE_NOT_HELD || !is_ready(region));
        if (region->chunks && !stays) drop_region(region, keeper);
    }
}
