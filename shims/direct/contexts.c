#include "direct/contexts.h"

#include <string.h>

#include "direct/hooks.h"

__asm__(
    ".pushsection .rodata\n"
    "kernels_ptx: .incbin \"direct/kernels.ptx\"\n"
    ".byte 0\n"
    ".popsection");
extern const char kernels_ptx[] __attribute__((visibility("hidden")));

struct context contexts[MAX_CONTEXTS];

static struct {
    claim claim; /* one is set up at a time */
    _Atomic(const char *) trouble;
} setup;

static struct context *find(const void *handle) {
    EACH_CONTEXT(context) if (context->handle == handle) return context;
    return NULL;
}

static bool is_primary(void *handle, int device) {
    unsigned flags;
    int active = 0;
    void *primary = NULL;
    if (cuda.cuDevicePrimaryCtxGetState(device, &flags, &active) || !active ||
        cuda.cuDevicePrimaryCtxRetain(&primary, device))
        return false;
    cuda.cuDevicePrimaryCtxRelease_v2(device);
    return primary == handle;
}

static int load_kernels(struct context *context) {
    void *module;
    int result = cuda.cuModuleLoadData(&module, kernels_ptx);
    if (result) return result;
    if ((result = cuda.cuModuleGetFunction(&context->survey, module, "survey")) ||
        (result = cuda.cuModuleGetFunction(&context->size_up, module, "size_up")) ||
        (result = cuda.cuModuleGetFunction(&context->pack, module, "pack")) ||
        (result = cuda.cuModuleGetFunction(&context->unpack, module, "unpack")) ||
        (result = cuda.cuMemAlloc_v2(&context->workspace, sizeof(struct workspace))))
        cuda.cuModuleUnload(module);
    return result;
}

/* Returns NULL, or what is wrong. If that may pass, `lasting` is cleared. */
static const char *set_up(struct context *context, void *handle, bool *lasting) {
    enum { FIRST_MODULE_ERROR = 200, INVALID_CONTEXT = 201, LAST_MODULE_ERROR = 500 };
    void *green = NULL;
    size_t granularity = 0;
    if (cuda.cuCtxGetDevice(&context->device) || cuda.cuCtxGetId(handle, &context->id))
        return *lasting = false, "a context did not answer";
    if (cuda.cuStreamGetGreenCtx && !cuda.cuStreamGetGreenCtx(NULL, &green) && green)
        return "the program uses a green context";
    struct allocation_properties properties = {.type = ALLOCATION_PINNED,
                                               .location = {LOCATION_DEVICE, context->device}};
    if (context->device >= MAX_DEVICES || cuda.cuDeviceGetUuid(context->uuid, context->device) ||
        cuda.cuMemGetAllocationGranularity(&granularity, &properties, 0) || !granularity ||
        CHUNK_BYTES % granularity)
        return "the GPU cannot map memory in pieces of 2 MiB";
    enum { DESCRIPTORS_SUPPORTED = 103 };
    int supported = 0;
    cuda.cuDeviceGetAttribute(&supported, DESCRIPTORS_SUPPORTED, context->device);
    context->can_export = supported;
    context->primary = is_primary(handle, context->device);
    int result = load_kernels(context);
    *lasting =
        result >= FIRST_MODULE_ERROR && result <= LAST_MODULE_ERROR && result != INVALID_CONTEXT;
    if (!result) return NULL;
    return *lasting ? "the driver cannot compile our kernels; that takes libnvidia-ptxjitcompiler "
                      "and a GPU of compute capability 7.5 or more"
                    : "our kernels could not be loaded";
}

static struct context *add(void *handle) {
    struct context *context = find(NULL);
    struct thread_setting before;
    bool lasting = true;
    if (!context) return NULL;
    claim_wait(&context->claim, context);
    context->primary = false; /* the entry may have been another context's */
    context->stream = NULL;
    cuda_enter(handle, &before);
    const char *trouble = setup.trouble = set_up(context, handle, &lasting);
    cuda_leave(&before);
    context->usable = !trouble;
    if (!trouble || lasting) context->handle = handle;
    context->claim = NULL;
    return context;
}

struct context *context_current(void) {
    void *handle = NULL;
    if (cuda.cuCtxGetCurrent(&handle) || !handle) return NULL;
    struct context *context = find(handle);
    if (context && context_has_ended(context)) {
        contexts_settle_primaries();
        context = NULL;
    }
    if (!context) {
        claim_wait(&setup.claim, &handle);
        if (!(context = find(handle))) context = add(handle);
        if (context && context->handle != handle) context = NULL;
        setup.claim = NULL;
    }
    return context && context->usable ? context : NULL;
}

const char *contexts_trouble(void) { return setup.trouble; }

/* Only a primary context's handle can still be asked about after its end. The others end by calls
 * that we hook. */
bool context_has_ended(const struct context *context) {
    enum { INVALID_CONTEXT = 201, CONTEXT_IS_DESTROYED = 709 };
    void *handle = context->handle;
    uint64_t id;
    if (!handle || !context->primary) return false;
    int result = cuda.cuCtxGetId(handle, &id);
    return result ? result == INVALID_CONTEXT || result == CONTEXT_IS_DESTROYED : id != context->id;
}

void context_settle(struct context *context, bool ended) {
    if (!context) return;
    if (ended) {
        backed_free_all(context);
        context->usable = false;
        context->handle = NULL;
    }
    context->claim = NULL;
}

void contexts_settle_primaries(void) {
    EACH_CONTEXT(context) {
        if (!context->handle || !context->primary) continue;
        claim_wait(&context->claim, context);
        context_settle(context, context_has_ended(context));
    }
}

void contexts_forget(void) {
    memset(contexts, 0, sizeof contexts);
    memset(&setup, 0, sizeof setup);
}
