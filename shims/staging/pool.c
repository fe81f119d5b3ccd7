#include "staging/pool.h"

#include <linux/futex.h>

#include "base/sys.h"
#include "base/workers.h"

/* A 2 MiB chunk lasts about 50 us at link speed, which is too short to sleep between chunks. */
#define SPIN_NS (300 * MICROSECOND)
/* A worker that holds a piece this long was descheduled. */
#define STALL_NS MILLISECOND
#define PIECE (16 * KIB)
enum { CHUNKS_BEFORE_REHIRING = 128, SPINS_PER_LOOK = 256 };

enum { IDLE, POSTED, WORKING, QUIT };

/* Each thread starts on a lane of its own and then helps with the others, so a slow or absent one
 * holds up no more than the piece that it is on. The caller's lane is the last. */
static struct lane {
    _Alignas(128) atomic_size_t next;
    size_t end;
    atomic_int state, asleep;
} lanes[MAX_WORKERS + 1];

/* Unchanged while any lane is WORKING. */
static _Alignas(128) struct {
    bool to_staging;
    char *to;
    const char *from;
    unsigned lanes;
    struct copier copier;
} job;

static struct workers workers;
static _Alignas(128) struct {
    bool started;
    unsigned wanted, active, calm_chunks;
} pool;

static void copy_lanes(unsigned first) {
    for (unsigned i = 0; i < job.lanes; i++) {
        struct lane *lane = &lanes[(first + i) % job.lanes];
        for (size_t at;
             lane->next < lane->end && (at = atomic_fetch_add(&lane->next, PIECE)) < lane->end;)
            copier_copy(&job.copier, job.to + at, job.from + at, smaller(PIECE, lane->end - at),
                        job.to_staging);
    }
    copier_drain();
}

static bool change(struct lane *lane, int from, int to) {
    return lane->state == from && atomic_compare_exchange_strong(&lane->state, &from, to);
}

static void await_work(struct lane *lane) {
    uint64_t began = now_ns();
    for (unsigned spins = 1; lane->state == IDLE; spins++) {
        relax();
        if (spins % SPINS_PER_LOOK) continue;
        if (now_ns() - began < SPIN_NS) {
            sys(SYS_sched_yield); /* to a thread with real work, if one wants this core */
            continue;
        }
        lane->asleep = true;
        /* Not on `state`: a post that is withdrawn would leave no trace there. */
        if (lane->state == IDLE) sys(SYS_futex, &lane->asleep, FUTEX_WAIT_PRIVATE, true);
        lane->asleep = false;
        began = now_ns();
    }
}

static void work(unsigned index) {
    struct lane *lane = &lanes[index];
    for (; lane->state != QUIT; await_work(lane)) {
        if (!change(lane, POSTED, WORKING)) continue;
        copy_lanes(index);
        atomic_store_explicit(&lane->state, IDLE, memory_order_release);
    }
}

static void post(unsigned helpers, int state) {
    for (unsigned i = 0; i < helpers; i++)
        atomic_store_explicit(&lanes[i].state, state, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
    for (unsigned i = 0; i < helpers; i++)
        if (lanes[i].asleep && atomic_exchange(&lanes[i].asleep, false))
            sys(SYS_futex, &lanes[i].asleep, FUTEX_WAKE_PRIVATE, 1);
}

/* A worker that has not begun is not waited for. Returns whether one held us up. */
static bool collect(unsigned helpers) {
    uint64_t began = now_ns(), waited = 0;
    for (unsigned i = 0; i < helpers; i++) change(&lanes[i], POSTED, IDLE);
    for (unsigned i = 0; i < helpers; i++)
        for (unsigned spins = 1; lanes[i].state != IDLE; spins++) {
            relax();
            if (spins % SPINS_PER_LOOK) continue;
            sys(SYS_sched_yield); /* it may be waiting for this core */
            waited = now_ns() - began;
        }
    return waited > STALL_NS;
}

/* On a crowded machine fewer workers are faster. Those left without work go to sleep. */
static void adapt(bool stalled) {
    if (stalled) {
        pool.active -= (pool.active + 3) / 4;
        pool.calm_chunks = 0;
    } else if (pool.active < workers.count && ++pool.calm_chunks >= CHUNKS_BEFORE_REHIRING) {
        pool.active++;
        pool.calm_chunks = 0;
    }
}

void pool_open(struct copier copier, unsigned threads) {
    job.copier = copier;
    pool.wanted = threads - 1;
}

static void start(void) {
    for (unsigned i = 0; i < MAX_WORKERS; i++) lanes[i].state = IDLE;
    workers_start(&workers, pool.wanted, work);
    pool.started = true;
    pool.active = workers.count;
}

unsigned pool_copy(char *to, const char *from, size_t length, bool to_staging) {
    if (!pool.started) start();
    size_t pieces = round_up(length, PIECE) / PIECE;
    if (!pieces) return 1;
    unsigned count = (unsigned)smaller(pool.active + 1, pieces), helpers = count - 1;
    job.to_staging = to_staging;
    job.to = to;
    job.from = from;
    job.lanes = count;
    for (unsigned i = 0; i < count; i++) {
        atomic_store_explicit(&lanes[i].next, pieces * i / count * PIECE, memory_order_relaxed);
        lanes[i].end = smaller(pieces * (i + 1) / count * PIECE, length);
    }
    post(helpers, POSTED);
    copy_lanes(helpers);
    adapt(collect(helpers));
    return count;
}

void pool_close(void) {
    if (!pool.started) return;
    post(workers.count, QUIT);
    workers_join(&workers, UINT64_MAX);
    pool.started = false;
}

void pool_forget(void) {
    workers.count = 0;
    pool.started = false;
}
