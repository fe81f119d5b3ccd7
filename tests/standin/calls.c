/* The driver's lock, and failures on request. */
#include <pthread.h>
#include <sys/prctl.h>

#include "gpu.h"

enum { RELAXED = 2 };

static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
static __thread int capture_mode;

bool on_service_thread(void) {
    char name[17] = {0};
    prctl(PR_GET_NAME, name);
    return !strncmp(name, "cuda", 4) && strlen(name) == 15;
}

static bool is_nth_call(void) {
    static size_t wanted, count;
    size_t now = world_number("fail-nth", 0);
    if (now != wanted) wanted = now, count = 0;
    if (++count != wanted) return false;
    close(open_in_world("failed-nth", true, O_WRONLY | O_CREAT));
    return true;
}

int begin_call(const char *name) {
    char word[96];
    bool service = on_service_thread();
    for (pthread_mutex_lock(&one_at_a_time); state != RUNNING && !service;) {
        pthread_mutex_unlock(&one_at_a_time);
        usleep(1000);
        pthread_mutex_lock(&one_at_a_time);
    }
    if (state == CHECKPOINTED) abort(); /* there is no context to call into */
    snprintf(word, sizeof word, "fail-call-%s;", name + (strncmp(name, "do_", 3) ? 0 : 3));
    if (fault(word) || (service && is_nth_call()))
        return fault("as-oom") ? OUT_OF_MEMORY : UNKNOWN_ERROR;
    return service && capture_mode != RELAXED && fault("capturing") ? CAPTURING : OK;
}

void end_call(int *result) {
    (void)result;
    pthread_mutex_unlock(&one_at_a_time);
}

void await_calls(void) {
    pthread_mutex_lock(&one_at_a_time);
    pthread_mutex_unlock(&one_at_a_time);
}

void reset_calls(void) { pthread_mutex_init(&one_at_a_time, NULL); }

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return OK;
}
