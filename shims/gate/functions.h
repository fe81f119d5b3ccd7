/* Leads libcuda's functions through the gate, without knowing what arguments they take. */
#pragma once
#include <stdint.h>

#include "base/library.h"

/* A function that we know nothing of has each word that may be an argument replaced by `vet`. */
struct vetting {
    bool (*is_known)(const char *name);
    uint64_t (*vet)(uint64_t argument);
};

/* Changes nothing in libcuda yet. Returns false if a function that must wait cannot be made to. */
bool gate_build(const struct library *libcuda, struct vetting vetting);

/* Where that function finds its implementation, once a call has passed the gate, or NULL. */
void **gate_slot_behind(const struct library *libcuda, const struct function *function);

void gate_install(void);

/* False if something else, such as a profiler, has taken a function over since. */
bool gate_is_installed(void);
