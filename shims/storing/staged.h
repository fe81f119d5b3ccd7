/* Moves the staging buffer's content to the store, and brings it back.
 *
 * No hook sees all that the driver does with the buffer. So it leaves only once the driver has
 * filled it, and before the driver gets it again it reads as it did: its chunks' files are mapped
 * in its place, which takes no memory but the page cache. */
#pragma once
#include "base/path.h"

/* Both do nothing if there is nothing to do, and change nothing if they return false. */
bool staged_evict(const struct resources *resources);
bool staged_recall(const struct resources *resources);

/* How much of the buffer reads as zeros now, because it is in the store. */
size_t staged_away(void);

void staged_forget(void); /* in a forked child */
