#include "base/parallel.h"

struct workers phase_workers;

static struct {
    bool (*visit)(void *what, size_t index, unsigned thread);
    void *what;
    size_t count;
    atomic_size_t next;
    atomic_bool failed;
} loop;

static void work_as(unsigned thread) {
    for (size_t index; !loop.failed && (index = loop.next++) < loop.count;)
        if (!loop.visit(loop.what, index, thread)) loop.failed = true;
}

static void work(unsigned index) { work_as(index + 1); }

bool in_parallel(size_t count, unsigned threads,
                 bool (*visit)(void *what, size_t index, unsigned thread), void *what) {
    loop.visit = visit;
    loop.what = what;
    loop.count = count;
    loop.next = 0;
    loop.failed = false;
    workers_start(&phase_workers, (unsigned)larger(smaller(threads, count), 1) - 1, work);
    work_as(0);
    workers_join(&phase_workers, UINT64_MAX);
    return !loop.failed;
}
