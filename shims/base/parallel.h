/* Raw threads that the service thread starts for one piece of work, and joins before the next. */
#pragma once
#include "base/sys.h"
#include "base/workers.h"

extern struct workers phase_workers;

/* Calls `visit` for each index below `count`, on up to `threads` threads, of which this is one.
 * `thread` is below `threads`. It stops early, and returns false, once a visit returns false. */
bool in_parallel(size_t count, unsigned threads,
                 bool (*visit)(void *what, size_t index, unsigned thread), void *what);
