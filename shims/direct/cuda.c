#include "direct/cuda.h"

#include <string.h>

#include "gate/functions.h"

struct cuda cuda;

static const char NOT_STUBS[] = "this libcuda's functions are not stubs that we recognise";

static struct entry {
    const char *name;
    void *function; /* the member of `cuda` */
    void *hook;
    bool optional, found;
    void **slot;
} entries[] = {
#define CALLED(name, ...) {#name, &cuda.name, NULL, false, false, NULL},
#define HOOKED(name, ...) {#name, &cuda.name, hook_##name, false, false, NULL},
#define CALLED_IF_THERE(name, ...) {#name, &cuda.name, NULL, true, false, NULL},
#define HOOKED_IF_THERE(name, ...) {#name, &cuda.name, hook_##name, true, false, NULL},
    CUDA_CALLED(CALLED) CUDA_HOOKED(HOOKED) CUDA_CALLED_IF_THERE(CALLED_IF_THERE)
        CUDA_HOOKED_IF_THERE(HOOKED_IF_THERE)};

static struct entry *entry_named(const char *name) {
    for (struct entry *e = entries; e < entries + COUNT(entries); e++)
        if (!strcmp(e->name, name)) return e;
    return NULL;
}

static const char *find_entries(const struct library *libcuda) {
    struct function function;
    for (size_t cursor = 0; next_export(libcuda, &cursor, &function);) {
        struct entry *e = entry_named(function.name);
        if (!e) continue;
        if (e->hook && !(e->slot = gate_slot_behind(libcuda, &function))) return NOT_STUBS;
        const void *code = e->hook ? *e->slot : function.code;
        memcpy(e->function, &code, sizeof code);
        e->found = true;
        /* Two versions of a function may be one. Then either hook will do. */
        for (struct entry *other = entries; other < entries + COUNT(entries); other++)
            if (other != e && other->slot == e->slot) e->slot = NULL;
    }
    for (struct entry *e = entries; e < entries + COUNT(entries); e++)
        if (!e->found && !e->optional) return "this libcuda lacks a function that it needs";
    return NULL;
}

static bool is_hooked(const char *name) {
    const struct entry *e = entry_named(name);
    return e && e->hook;
}

const char *cuda_hook(const struct library *libcuda, uint64_t (*vet_argument)(uint64_t)) {
    const struct vetting vetting = {is_hooked, vet_argument};
    const char *why = gate_build(libcuda, vetting) ? find_entries(libcuda) : NOT_STUBS;
    if (why) return why;
    for (struct entry *e = entries; e < entries + COUNT(entries); e++)
        if (e->slot) __atomic_store_n(e->slot, e->hook, __ATOMIC_RELEASE);
    gate_install();
    return NULL;
}

bool cuda_is_hooked(void) {
    for (struct entry *e = entries; e < entries + COUNT(entries); e++)
        if (e->slot && *e->slot != e->hook) return false;
    return gate_is_installed();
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
