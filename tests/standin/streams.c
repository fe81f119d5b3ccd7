/* Streams are as late as they may be: work is done only when somebody waits for it, and an event
 * is never ready the first time that it is asked. */
#include "gpu.h"

enum { MAX_EVENTS = 128, DEPTH = 128 };

static struct stream {
    uint64_t context_id; /* it ends with that context */
    bool spoiled;
    size_t queued, done;
    struct operation operations[DEPTH];
} streams[MAX_CONTEXTS];

static struct event {
    bool used, asked;
    struct stream *stream;
    size_t after;
} events[MAX_EVENTS];

static void run_until(struct stream *stream, size_t count) {
    for (; stream && stream->done < count; stream->done++) {
        struct operation *operation = &stream->operations[stream->done % DEPTH];
        operation->run(operation);
    }
}

int queue(void *handle, struct operation operation) {
    struct stream *stream = handle;
    if (!current_context) return INVALID_CONTEXT;
    if (!stream) return operation.run(&operation), OK;
    if (stream->context_id != current_context->id) abort(); /* of another context, or ended */
    if (stream->spoiled) return 719;
    if (stream->queued - stream->done == DEPTH) run_until(stream, stream->done + 1);
    stream->operations[stream->queued++ % DEPTH] = operation;
    return OK;
}

bool work_or_events_exist(void) {
    bool any = false;
    for (unsigned i = 0; i < MAX_CONTEXTS; i++) any |= streams[i].done != streams[i].queued;
    for (unsigned i = 0; i < MAX_EVENTS; i++) any |= events[i].used;
    return any;
}

/* After a restore, the service thread cannot use a stream that it made before the checkpoint. */
void spoil_streams(void) {
    for (unsigned i = 0; i < MAX_CONTEXTS; i++) streams[i].spoiled = true;
}

void reset_streams(void) {
    for (unsigned i = 0; i < MAX_CONTEXTS; i++) streams[i].context_id = 0;
}

/* Not in the real driver. There, a second that runs kernels slows the program's graphs. */
static int created_so_far;
int standin_streams_created(void) { return created_so_far; }

/* A context has one at a time. */
STUB(cuStreamCreate, struct stream **created) {
    CALL;
    if (!current_context) return INVALID_CONTEXT;
    struct stream *stream = &streams[number_of(current_context)];
    if (stream->context_id == current_context->id) return OUT_OF_MEMORY;
    created_so_far++;
    stream->spoiled = false;
    return (*created = stream)->context_id = current_context->id, OK;
}

STUB(cuStreamDestroy_v2, struct stream *stream) {
    if (stream->done != stream->queued) abort(); /* its memory is about to go */
    return stream->context_id = 0, OK;
}

/* Even when it is made to fail, the work is over afterwards, as after a real error. */
int cuStreamSynchronize(struct stream *stream) {
    __attribute__((cleanup(end_call))) int failure = begin_call(__func__);
    if ((uintptr_t)stream > 2) run_until(stream, stream->queued);
    return failure;
}

int cuStreamQuery(struct stream *stream) { return cuStreamSynchronize(stream); }

STUB(cuEventCreate, struct event **created) {
    CALL;
    for (struct event *e = events; e < events + MAX_EVENTS; e++)
        if (!e->used) return *(*created = e) = (struct event){.used = true}, OK;
    return OUT_OF_MEMORY;
}

STUB(cuEventRecord, struct event *event, struct stream *stream) {
    CALL;
    return *event = (struct event){true, false, stream, stream->queued}, OK;
}

int cuEventQuery(struct event *event) {
    if (!event->asked) return event->asked = true, NOT_READY;
    CALL;
    run_until(event->stream, event->after);
    return OK;
}

STUB(cuEventDestroy_v2, struct event *event) { return event->used = false, OK; }

static void copy(const struct operation *o) { mempcpy(o->to, o->from, o->length); }
static void fill(const struct operation *o) { memset(o->to, (int)o->more[0], o->length); }

static void copy_in(const struct operation *o) {
    copy(o);
    if (o->length >= 2 * MIB && fault("flip-on-the-way")) o->to[o->length / 3] ^= 4;
}

STUB(cuMemcpyDtoDAsync_v2, char *to, const char *from, size_t length, void *stream) {
    CALL;
    return queue(stream, (struct operation){copy, to, from, length, {0}});
}

/* With pageable memory, these two are over when they return. */
STUB(cuMemcpyDtoHAsync_v2, char *to, const char *from, size_t length, struct stream *stream) {
    CALL_ON(from);
    int result = queue(stream, (struct operation){copy, to, from, length, {0}});
    if (stream && !is_pinned(to, length)) run_until(stream, stream->queued);
    return result;
}

STUB(cuMemcpyHtoDAsync_v2, char *to, const char *from, size_t length, struct stream *stream) {
    CALL_ON(to);
    int result = queue(stream, (struct operation){copy_in, to, from, length, {0}});
    if (stream && !is_pinned(from, length)) run_until(stream, stream->queued);
    return result;
}

STUB(cuMemsetD32Async, char *to, unsigned value, size_t count, void *stream) {
    CALL;
    return value ? INVALID : queue(stream, (struct operation){fill, to, NULL, 4 * count, {0}});
}
