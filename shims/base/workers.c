#include "base/workers.h"

#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>

#include "base/sys.h"

static int worker_main(void *argument) {
    struct worker *worker = argument;
    /* Otherwise it keeps the service thread's name, which is how clients find that thread. */
    sys(SYS_prctl, PR_SET_NAME, "ckptscope");
    worker->workers->work((unsigned)(worker - worker->workers->each));
    return 0;
}

void workers_start(struct workers *workers, unsigned count, void (*work)(unsigned index)) {
    /* CLONE_UNTRACED: a tracer that follows threads would start ours stopped. */
    const int flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD |
                      CLONE_SYSVSEM | CLONE_CHILD_CLEARTID | CLONE_UNTRACED;
    uint64_t all = UINT64_MAX, before;
    if (!workers->count) workers->work = work;
    sys(SYS_rt_sigprocmask, SIG_SETMASK, &all, &before, sizeof all);
    while (workers->count < smaller(count, MAX_WORKERS)) {
        struct worker *worker = &workers->each[workers->count];
        worker->workers = workers;
        worker->alive = 1;
        worker->tid = clone(worker_main, worker->stack + WORKER_STACK, flags, worker, NULL, NULL,
                            &worker->alive);
        if (worker->tid < 0) break;
        workers->count++;
    }
    sys(SYS_rt_sigprocmask, SIG_SETMASK, &before, NULL, sizeof before);
}

bool workers_join(struct workers *workers, uint64_t patience_ns) {
    const struct timespec nap = {0, 10 * MILLISECOND};
    uint64_t began = now_ns();
    for (; workers->count; workers->count--) {
        struct worker *worker = &workers->each[workers->count - 1];
        while (worker->alive) {
            if (now_ns() - began > patience_ns) return false;
            sys(SYS_futex, &worker->alive, FUTEX_WAIT, 1, &nap);
        }
        /* The word is cleared a moment before the thread is unlisted. The wait is bounded
         * because a thread that ended long ago may have passed its id on. */
        uint64_t ended = now_ns();
        while (!sys(SYS_tgkill, sys(SYS_getpid), worker->tid, 0) && now_ns() - ended < SECOND)
            sys(SYS_sched_yield);
    }
    return true;
}
