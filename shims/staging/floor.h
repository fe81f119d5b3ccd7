/* Only in the build that measures the floor, which is never preloaded into a user's program. */
#pragma once
#include <string.h>

#include "base/sys.h"

static uint64_t worthless;

/* For measuring the floor: chunks that begin and end with this word are NOT copied, and come back
 * as garbage. No setting reaches this. Only a process can ask for it, about its own data. */
EXPORT void ckptscope_discard_chunks_of(uint64_t word) { worthless = word; }

static bool floor_discard(char *to, const char *from, size_t length, bool to_staging) {
    if (!worthless) return false;
    size_t last = length - sizeof worthless;
    if (memcmp(from, &worthless, sizeof worthless) || memcmp(from + last, from, sizeof worthless))
        return false;
    if (to_staging) {
        memcpy(to, &worthless, sizeof worthless);
        memcpy(to + last, &worthless, sizeof worthless);
    }
    return true;
}
