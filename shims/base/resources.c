#include "base/machine.h"
#include "base/path.h"
#include "base/settings.h"
#include "base/workers.h"

/* More threads than this make the pieces of a chunk too small to pay for handing them out. */
enum { MAX_COPY_THREADS = 16 };

struct resources resources_now(void) {
    size_t threads = smaller(usable_cores(""), MAX_WORKERS), copying;
    if (settings.threads) copying = threads = smaller(threads, settings.threads);
    /* One core is left for the rest of the machine, where there are enough. */
    else copying = smaller(threads - (threads > 4), MAX_COPY_THREADS);
    return (struct resources){copier_choose(settings.copy), (unsigned)threads, (unsigned)copying,
                              under_ptrace()};
}
