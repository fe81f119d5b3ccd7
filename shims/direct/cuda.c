#include "direct/cuda.h"

#include <dlfcn.h>
#include <string.h>

#include "base/old_glibc.h"

struct cuda cuda;

static struct entry {
    const char *name;
    void *function; /* the member of `cuda` */
    void *hook;
    bool optional;
    void **slot;
} entries[] = {
#define CALLED(name, ...) {#name, &cuda.name, NULL, false, NULL},
#define HOOKED(name, ...) {#name, &cuda.name, hook_##name, false, NULL},
#define CALLED_IF_THERE(name, ...) {#name, &cuda.name, NULL, true, NULL},
#define HOOKED_IF_THERE(name, ...) {#name, &cuda.name, hook_##name, true, NULL},
    CUDA_CALLED(CALLED) CUDA_HOOKED(HOOKED) CUDA_CALLED_IF_THERE(CALLED_IF_THERE)
        CUDA_HOOKED_IF_THERE(HOOKED_IF_THERE)};

/* Each exported function is a stub, which is also what the runtime gets from cuGetProcAddress. It
 * compares a variable with a constant to see whether the driver has shut down, and then calls
 * through a slot of a writable table. Returns that slot, or NULL for any other code. */
static void **slot_of(const uint8_t *stub) {
#if defined(__x86_64__)
    enum { WINDOW = 64, COMPARE_LENGTH = 10, CALL_LENGTH = 6 };
    static const uint8_t compare[] = {0x81, 0x3d}, constant[] = {0x00, 0xba, 0x1c, 0x32};
    static const uint8_t call[] = {0xff, 0x15};
    const uint8_t *at = memmem(stub, WINDOW - COMPARE_LENGTH, compare, sizeof compare);
    if (!at || memcmp(at + COMPARE_LENGTH - sizeof constant, constant, sizeof constant))
        return NULL;
    at += COMPARE_LENGTH;
    if (!(at = memmem(at, (size_t)(stub + WINDOW - at), call, sizeof call))) return NULL;
    int32_t distance;
    memcpy(&distance, at + sizeof call, sizeof distance);
    return (void **)((uintptr_t)at + CALL_LENGTH + (uintptr_t)(intptr_t)distance);
#else
    (void)stub;
    return NULL;
#endif
}

static const char *find_entries(void *library, bool (*is_writable)(const void *address)) {
    for (struct entry *e = entries; e < entries + COUNT(entries); e++) {
        void *function = dlsym(library, e->name);
        if (!function && !e->optional) return "this libcuda lacks a function that it needs";
        if (function && e->hook) {
            e->slot = slot_of(function);
            if (!e->slot || (uintptr_t)e->slot % sizeof *e->slot || !is_writable(e->slot) ||
                !(function = *e->slot))
                return "this libcuda's functions are not stubs that we recognise";
        }
        memcpy(e->function, &function, sizeof function);
    }
    return NULL;
}

const char *cuda_hook(bool (*is_writable)(const void *address)) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    const char *why = library ? find_entries(library, is_writable) : "libcuda has another name";
    dlerror(); /* a function that is missing is no error of the program's */
    for (struct entry *e = entries; !why && e < entries + COUNT(entries); e++)
        if (e->slot) __atomic_store_n(e->slot, e->hook, __ATOMIC_RELEASE);
    return why;
}

bool cuda_is_hooked(void) {
    for (struct entry *e = entries; e < entries + COUNT(entries); e++)
        if (e->slot && *e->slot != e->hook) return false;
    return true;
}

int cuda_enter(void *context, struct thread_setting *before) {
    enum { RELAXED = 2 };
    *before = (struct thread_setting){NULL, RELAXED};
    int result = cuda.cuThreadExchangeStreamCaptureMode(&before->capture_mode);
    int found = cuda.cuCtxGetCurrent(&before->context);
    if (result || found) return result ? result : found;
    return before->context == context ? 0 : cuda.cuCtxSetCurrent(context);
}

void cuda_leave(const struct thread_setting *before) {
    void *current = NULL;
    int mode = before->capture_mode;
    if (!cuda.cuCtxGetCurrent(&current) && current != before->context)
        cuda.cuCtxSetCurrent(before->context);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
}
