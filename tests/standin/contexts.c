/* Devices and contexts. With the world's file "devices", a process sees two GPUs; both are charged
 * to one card. */
#include "gpu.h"

enum { CONTEXT_IS_DESTROYED = 709 };

static struct context contexts[MAX_CONTEXTS]; /* the primary ones come first */
__thread struct context *current_context;

static uint64_t last_id;

void reset_contexts(void) {
    memset(contexts, 0, sizeof contexts);
    last_id = 0;
    reset_streams();
}

unsigned number_of(const struct context *context) { return context - contexts; }

bool has_had_context(void) { return last_id; }

static int create(struct context *context, int device) {
    return *context = (struct context){device, 1, ++last_id, 0}, OK;
}

static bool exists(int device) { return (unsigned)device < world_number("devices", 1); }

int cuDeviceGetCount(int *count) { return *count = world_number("devices", 1), OK; }
int cuDeviceGet(int *device, int ordinal) { return exists(*device = ordinal) ? OK : INVALID; }

/* The only attribute is that memory can be exported as descriptors. */
int cuDeviceGetAttribute(int *value, int attribute) {
    return *value = 1, attribute == 103 ? OK : INVALID;
}

int cuDeviceGetUuid(uint8_t *uuid, int device) {
    for (unsigned i = 0; i < 16; i++) uuid[i] = 0x11 * i;
    uuid[15] -= current_gpu + device;
    return OK;
}

STUB(cuDevicePrimaryCtxRetain, struct context **context, int device) {
    if (!exists(device)) return INVALID;
    *context = &contexts[device];
    return (*context)->references ? (*context)->references++, OK : create(*context, device);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *flags = 0, *active = contexts[device].references > 0, OK;
}

STUB(cuCtxCreate_v2, struct context **context, unsigned flags, int device) {
    for (*context = contexts + MAX_DEVICES; *context < contexts + MAX_CONTEXTS; ++*context)
        if (!(*context)->references && !flags && exists(device))
            return create(current_context = *context, device);
    return INVALID;
}

static int release(struct context *context, bool for_good) {
    if (!context || !context->references) return INVALID_CONTEXT;
    context->references = for_good ? 0 : context->references - 1;
    if (!context->references && current_context == context) current_context = NULL;
    return OK;
}

STUB(cuCtxDestroy, struct context *context) { return release(context, true); }
STUB(cuCtxDestroy_v2, struct context *context) { return release(context, true); }
STUB(cuCtxDetach, struct context *context) { return release(context, false); }
STUB(cuDevicePrimaryCtxRelease, int device) { return release(&contexts[device], false); }
STUB(cuDevicePrimaryCtxRelease_v2, int device) { return release(&contexts[device], false); }
STUB(cuDevicePrimaryCtxReset, int device) { return release(&contexts[device], true); }
STUB(cuDevicePrimaryCtxReset_v2, int device) { return release(&contexts[device], true); }

/* A green context keeps the primary one alive. */
STUB(cuGreenCtxCreate, struct context **green, UNUSED void *resources, int device) {
    *green = &contexts[device];
    return (*green)->references ? (*green)->references++, OK : create(*green, device);
}

STUB(cuGreenCtxDestroy, struct context *green) { return release(green, false); }

/* Not in the real driver: an end that no hook sees. */
int standin_end_primary(int device) { return release(&contexts[device], true); }

int cuCtxGetId(struct context *context, uint64_t *id) {
    return context->references ? *id = context->id, OK : CONTEXT_IS_DESTROYED;
}

STUB(cuCtxEnablePeerAccess, struct context *peer, unsigned flags) {
    return flags || !current_context || peer->device == current_context->device ? INVALID : OK;
}

int cuCtxGetCurrent(struct context **context) { return *context = current_context, OK; }

int cuCtxSetCurrent(struct context *context) {
    if (context && !context->references) abort(); /* the real one would use freed memory */
    return current_context = context, OK;
}

int cuCtxGetDevice(int *device) {
    return current_context ? *device = current_context->device, OK : INVALID_CONTEXT;
}

STUB(cuStreamGetGreenCtx, void *stream, struct context **green) {
    return *green = !stream && fault("green") ? current_context : NULL, OK;
}

STUB(cuCtxGetFlags, unsigned *flags) { return *flags = current_context->flags, OK; }
STUB(cuCtxSetFlags, unsigned flags) { return current_context->flags = flags, OK; }

int cuCtxSynchronize(void) {
    CALL;
    return OK;
}
