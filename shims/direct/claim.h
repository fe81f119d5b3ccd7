/* Exclusive use of one region or context. There is no lock on all of them: the driver's lock can
 * land while one of the program's threads is inside a hook, and CRIU can freeze it there. So the
 * service thread only ever tries, and leaves to the driver what it cannot have. */
#pragma once
#include <stdatomic.h>

#include "base/sys.h"

/* The owner, or NULL. An owner is any address that no other thread uses meanwhile. */
typedef _Atomic(const void *) claim;

static inline bool claim_try(claim *on, const void *owner) {
    const void *nobody = NULL;
    return atomic_compare_exchange_strong(on, &nobody, owner);
}

/* This lasts as long as the memory is away, as a call of the driver's would. */
static inline void claim_wait(claim *on, const void *owner) {
    for (uint64_t ns = 20 * MICROSECOND; !claim_try(on, owner);
         ns = smaller(2 * ns, 4 * MILLISECOND))
        nap(ns);
}
