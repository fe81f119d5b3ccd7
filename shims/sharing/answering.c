#include "sharing/answering.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>

#include "base/old_glibc.h"
#include "sharing/descriptors.h"
#include "sharing/exports.h"
#include "sharing/imports.h"

/* Nothing tells us when the last descriptor of freed memory is closed, so we look this often. */
enum { COLLECT_MS = 500 };

static struct {
    claim starting;
    atomic_bool started;
    claim deciding; /* whether it rests */
    atomic_bool resting;
} self;

static enum reply recall(struct link *owner, unsigned kinds) {
    claim_wait(&self.deciding, owner);
    bool resting = self.resting && !imports_describe().fixed;
    if (resting) {
        descriptors_set_aside(owner->pid);
        owner->recalled |= kinds;
    }
    self.deciding = NULL;
    return resting ? REPLY_YES : REPLY_NO;
}

static enum reply answer_importer(struct link *link, struct message *message, int *descriptor) {
    switch (message->what) {
    case ASK_HOLD:
        return exports_hold(link, message);
    case ASK_DESCRIPTOR:
        return exports_new_descriptor(message->name, descriptor);
    case ASK_LEAVE:
        if (!self.resting) break;
        link->absent = true;
        return REPLY_YES;
    case TELL_BACK:
        link->absent = false;
        break;
    case TELL_LET_GO:
        exports_let_go(link, message->name);
        exports_collect();
    }
    return REPLY_NO;
}

static int answer(struct link *link, struct message *message) {
    int descriptor = -1;
    if (!link->to_owner) message->what = answer_importer(link, message, &descriptor);
    else message->what = message->what == ASK_RECALL ? recall(link, message->flags) : REPLY_NO;
    return descriptor;
}

static bool has_strangers(void) { return imports_describe().strangers; }

static void ended(struct link *link) {
    exports_let_go_of_all(link);
    exports_collect();
}

static void *serve(void *unused) {
    static const struct answerer answerer = {has_strangers, answer, ended};
    sys(SYS_prctl, PR_SET_NAME, "ckptscope-share");
    for (uint64_t collected = now_ns();;) {
        links_serve(&answerer, COLLECT_MS);
        if (now_ns() - collected < COLLECT_MS * MILLISECOND / 2) continue;
        exports_collect();
        collected = now_ns();
    }
    return unused;
}

/* It calls the driver, so it must be a thread of libc's. Before glibc 2.34 that is in a library
 * which libcuda has loaded, and which we do not want to bring into every program. */
static bool start_thread(void) {
    int (*create)(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *) =
        dlsym(RTLD_DEFAULT, "pthread_create");
    void *library = create ? NULL : dlopen("libpthread.so.0", RTLD_LAZY);
    if (library) create = dlsym(library, "pthread_create");
    uint64_t all = UINT64_MAX, before;
    pthread_t thread;
    sys(SYS_rt_sigprocmask, SIG_SETMASK, &all, &before, sizeof all);
    bool started = create && !create(&thread, NULL, serve, NULL);
    sys(SYS_rt_sigprocmask, SIG_SETMASK, &before, NULL, sizeof before);
    return started;
}

bool answering_start(void) {
    if (self.started) return true;
    int saved = errno;
    claim_wait(&self.starting, &saved);
    if (!self.started && links_listen() && !(self.started = start_thread())) links_stop_listening();
    self.starting = NULL;
    errno = saved;
    return self.started;
}

bool answering_has_started(void) { return self.started; }

void answering_begin_rest(void) { self.resting = true; }

bool answering_end_rest(void) {
    bool is_recalled = false;
    claim_wait(&self.deciding, &is_recalled);
    EACH_LINK(link) is_recalled |= link->recalled != 0;
    self.resting = is_recalled;
    self.deciding = NULL;
    return !is_recalled;
}

void answering_forget(void) { self = (__typeof__(self)){0}; }
