#include "staging/transfer.h"

#include <string.h>

#include "base/settings.h"
#include "base/sys.h"
#include "staging/backings.h"
#include "staging/pool.h"

#ifdef CKPTSCOPE_FLOOR
#include "staging/floor.h"
#endif

static unsigned copy_part(char *to, const char *from, size_t length, bool to_staging) {
    if (length < POOL_MIN_COPY || !strcmp(settings.copy, "driver")) {
        memcpy(to, from, length);
        return 0;
    }
#ifdef CKPTSCOPE_FLOOR
    if (floor_discard(to, from, length, to_staging)) return 1;
#endif
    return pool_copy(to, from, length, to_staging);
}

unsigned transfer(char *to, const char *from, size_t length, bool to_staging,
                  const struct resources *resources) {
    unsigned threads = 0;
    for (size_t at = 0, step; at < length; at += step) {
        const char *staged = (to_staging ? to : from) + at;
        step = backings_before_access((struct access){staged, length - at, to_staging, resources});
        threads = (unsigned)larger(threads, copy_part(to + at, from + at, step, to_staging));
    }
    return threads;
}
