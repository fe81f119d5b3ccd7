#include "record/recorder.h"

#include <errno.h>

#include "base/settings.h"
#include "record/descriptions.h"
#include "record/rows.h"
#include "record/spans.h"
#include "record/stacks.h"

enum { MAX_PIPE_DATA = 64 << 10 };

static THREAD_LOCAL uint32_t thread_id;
static atomic_bool child_must_start;
static int start_error;

static void start(bool with_modules) {
    start_error = 0;
    if (!*settings.record || (start_error = segment_create(settings.record))) return;
    spans_load_sizes(settings.record);
    describe_process();
    if (with_modules) describe_modules();
    else describe_libcuda();
    segment_publish();
}

void recorder_start(void) { start(true); }
void recorder_stop(void) { segment_close(); }
int recorder_error(void) { return start_error; }

void recorder_after_fork(void) {
    thread_id = 0;
    segment_forget();
    child_must_start = true;
}

static struct row *begin(size_t room, int fd, uint32_t path) {
    struct row *row = segment_append(room);
    if (!row) return NULL;
    if (!thread_id) thread_id = (uint32_t)sys(SYS_gettid);
    row->tid = thread_id;
    row->fd = fd;
    row->path = path;
    return row;
}

static void set_outcome(struct row *row, uint64_t start_ns, uint64_t end_ns, int64_t result) {
    row->start_ns = start_ns;
    row->end_ns = end_ns;
    row->ret = result;
    row->error = result == -1 ? errno : 0;
}

static void set_head(struct row *row, const void *bytes, size_t length) {
    memcpy(row->head, bytes, smaller(length, sizeof row->head));
}

static char *put_spans(struct row *row, char *at, struct spans *spans, bool after) {
    for (const struct span *span = spans->at; span < spans->at + spans->count; span++) {
        /* The caller keeps what it stated alive during the call; it promised nothing more. */
        if (after && span->assumed && !readable(span->start, span->length)) {
            spans->flags |= FLAG_UNREADABLE;
            continue;
        }
        at = put_part(at, span->tag + after, span->start, span->length);
        if (span->tag == TAG_ARG_IN) set_head(row, span->start, span->length);
    }
    return at;
}

/* Apart, so that the room for a stack is not taken from every caller's. */
static __attribute__((noinline)) struct row *begin_with_stack(size_t room, int fd, uint32_t path,
                                                              const struct caller *caller,
                                                              char **next) {
    struct stack stack;
    size_t length = stacks_take(&stack, *caller);
    struct row *row = begin(part_room(length) + room, fd, path);
    if (row) *next = put_part(parts_of(row), TAG_STACK, &stack, length);
    return row;
}

int record_ioctl(int (*real)(int, unsigned long, ...), int fd, unsigned long request, void *arg,
                 const struct caller *caller) {
    if (child_must_start && atomic_exchange(&child_must_start, false)) start(false);
    if (!segment_enter()) return real(fd, request, arg);

    struct file file = describe_file(fd);
    struct spans spans;
    size_t room = 0;
    spans_find(&spans, file.kind, (uint32_t)request, arg);
    for (unsigned i = 0; i < spans.count; i++) room += 2 * part_room(spans.at[i].length);
    char *before = NULL;
    struct row *row = settings.stacks ? begin_with_stack(room, fd, file.path, caller, &before)
                                      : begin(room, fd, file.path);
    if (!row) {
        segment_leave();
        return real(fd, request, arg);
    }

    /* The row is visible during the call, so a capture shows where a process hung or died. */
    char *after = put_spans(row, before ? before : parts_of(row), &spans, false);
    row->request = (uint32_t)request;
    row->start_ns = row->end_ns = now_ns();
    commit(row, KIND_IOCTL, spans.flags | FLAG_UNFINISHED);
    int result = real(fd, request, arg);
    set_outcome(row, row->start_ns, now_ns(), result);
    put_spans(row, after, &spans, true);
    commit(row, KIND_IOCTL, spans.flags);
    segment_leave();
    return result;
}

/* A row for a call on memory that has just returned. `segment_enter` is the caller's. */
static struct row *begin_memory(uint64_t start_ns, int fd, const void *addr, size_t length,
                                int64_t result) {
    uint64_t end_ns = now_ns();
    struct row *row = begin(0, fd, describe_file(fd).path);
    if (row) {
        set_outcome(row, start_ns, end_ns, result);
        row->addr = (uintptr_t)addr;
        row->length = length;
    }
    return row;
}

void record_mmap(uint64_t start_ns, void *addr, size_t length, int prot, int flags, int fd,
                 off_t offset, void *result, unsigned marks) {
    if (!segment_enter()) return;
    struct row *row =
        begin_memory(start_ns, flags & MAP_ANONYMOUS ? -1 : fd, addr, length, (intptr_t)result);
    if (row) {
        row->fd = fd;
        row->prot = (uint32_t)prot;
        row->map_flags = (uint32_t)flags;
        row->offset = (uint64_t)offset;
        commit(row, KIND_MMAP, marks);
    }
    segment_leave();
}

void record_munmap(uint64_t start_ns, void *addr, size_t length, int result, unsigned marks) {
    if (!segment_enter()) return;
    struct row *row = begin_memory(start_ns, -1, addr, length, result);
    if (row) commit(row, KIND_MUNMAP, marks);
    segment_leave();
}

void record_copy(uint64_t start_ns, const void *staged, const void *other, size_t length,
                 unsigned marks, unsigned threads) {
    if (!segment_enter()) return;
    struct row *row = begin_memory(start_ns, -1, staged, length, threads);
    if (row) {
        row->offset = (uintptr_t)other;
        commit(row, KIND_COPY, marks);
    }
    segment_leave();
}

void record_step(struct step_record step) {
    if (!segment_enter()) return;
    struct row *row = begin_memory(step.start_ns, -1, NULL, step.length, larger(step.threads, 1));
    if (row) {
        if (step.failed) row->ret = -1;
        row->request = step.step;
        row->addr = step.zeros;
        row->offset = step.moved;
        commit(row, KIND_STEP, step.marks);
    }
    segment_leave();
}

void record_pipe(int kind, uint64_t start_ns, int fd, const void *data, ssize_t result) {
    if (!segment_enter()) return;
    uint64_t end_ns = now_ns();
    size_t length = result > 0 ? smaller((size_t)result, MAX_PIPE_DATA) : 0;
    struct file file = describe_file(fd);
    struct row *row = file.kind == FILE_PIPE ? begin(part_room(length), fd, file.path) : NULL;
    if (row) {
        set_outcome(row, start_ns, end_ns, result);
        if (length) set_head(row, data, length);
        put_part(parts_of(row), TAG_DATA, length ? data : "", length);
        commit(row, kind, 0);
    }
    segment_leave();
}
