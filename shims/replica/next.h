/* The function of the same name behind ours: libc's, or that of another preloaded library. */
#pragma once
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>

#include "base/old_glibc.h"
#include "base/sys.h"

struct next {
    const char *name;
    _Atomic(void *) found;
};

/* Our constructors ask for each, so that no later call enters the loader. An earlier constructor
 * may come first. NULL if there is none, or if the search itself has led back here. */
static inline void *next_function(struct next *next) {
    static THREAD_LOCAL bool searching;
    if (next->found || searching) return next->found;
    int saved = errno;
    searching = true;
    next->found = dlsym(RTLD_NEXT, next->name);
    searching = false;
    errno = saved;
    return next->found;
}

/* A raw system call's result, as libc would give it. */
static inline long as_libc(long result) {
    if (!failed(result)) return result;
    errno = (int)-result;
    return -1;
}
