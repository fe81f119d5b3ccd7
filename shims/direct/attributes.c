/* Libraries tell cuMemAlloc's memory from mapped memory by its attributes, and choose by that how
 * to share it. So what we back must give cuMemAlloc's answers, not those of its mappings. */
#include "direct/contexts.h"
#include "direct/hooks.h"

enum { SYNC_MEMOPS = 6, IS_LEGACY_IPC_CAPABLE = 10, ALLOWED_HANDLE_TYPES = 14 };
enum { CONTEXT_SYNCS_MEMOPS = 0x80 };

/* The driver has written a number below 256, of a width that depends on the attribute. */
static void correct(uint8_t *value, int attribute, uint64_t address) {
    bool matters = attribute == SYNC_MEMOPS || attribute == IS_LEGACY_IPC_CAPABLE ||
                   attribute == ALLOWED_HANDLE_TYPES;
    const struct region *region = matters && value ? region_of_allocation(address) : NULL;
    if (!region) return;
    if (attribute == SYNC_MEMOPS) *value = region->syncs_memops;
    else *value = attribute == IS_LEGACY_IPC_CAPABLE && region->kind == REGION_BACKED;
}

int hook_cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
    int result = cuda.cuPointerGetAttribute(value, attribute, address);
    if (!result) correct(value, attribute, address);
    return result;
}

int hook_cuPointerGetAttributes(unsigned count, int *attributes, void **values, uint64_t address) {
    int result = cuda.cuPointerGetAttributes(count, attributes, values, address);
    for (unsigned i = 0; !result && i < count; i++) correct(values[i], attributes[i], address);
    return result;
}

/* Mapped memory cannot have this setting, but a whole context can. */
static int sync_memops_in(const struct context *context) {
    struct thread_setting before;
    unsigned flags;
    int result = cuda_enter(context->handle, &before);
    if (!result) result = cuda.cuCtxGetFlags(&flags);
    if (!result) result = cuda.cuCtxSetFlags(flags | CONTEXT_SYNCS_MEMOPS);
    cuda_leave(&before);
    return result;
}

/* The only attribute that can be set is set in order to register memory for RDMA. */
int hook_cuPointerSetAttribute(const void *value, int attribute, uint64_t address) {
    const struct context *context = NULL;
    regions_claim_range(address, 1, &address);
    EACH_REGION(region) {
        if (region->claim == &address && region->kind == REGION_BACKED) context = region->context;
    }
    bool is_ours = context && value && attribute == SYNC_MEMOPS && cuda.cuCtxSetFlags;
    bool on = is_ours && *(const uint8_t *)value;
    int result = !is_ours ? cuda.cuPointerSetAttribute(value, attribute, address)
                 : on     ? sync_memops_in(context)
                          : 0;
    EACH_REGION(region) {
        if (region->claim != &address) continue;
        if (!result) region->syncs_memops = on;
        region_leave_shared(region, result);
    }
    return result;
}
