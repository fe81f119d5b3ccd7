#include "intercept/service.h"

#include <errno.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/settings.h"
#include "control/pages.h"
#include "direct/path.h"
#include "intercept/phase.h"
#include "record/recorder.h"
#include "sharing/path.h"

enum { ATOMIC_WRITE = 4096 }; /* a pipe delivers this much in one piece */
enum { MAX_SPLITS = 16 };

/* A toggle that is carried out as separate actions. The driver reads each from the client's own
 * pipe, where we put it, and the client hears only the last reply. */
struct split {
    bool used;
    int commands;   /* the driver's end of that pipe */
    long ours;      /* keeps it open, also if the client dies */
    uint64_t inode; /* the driver may close its end, and give the number to another client */
    uint32_t action, failure;
};

static struct {
    uint32_t state;  /* from the driver's last reply */
    bool handshaken; /* it has answered a handshake as we expect, so `state` can be trusted */
    uint32_t op;     /* of the command that is being served */
    enum { NO_MESSAGE, MESSAGE, NEXT_PAGE } wanted; /* besides the driver's reply */
    struct split splits[MAX_SPLITS], *split;
} service;

/* True on the service thread, between a command and its reply. */
static THREAD_LOCAL bool serving;

static bool on_service_thread(void) {
    char name[17] = {0};
    sys(SYS_prctl, PR_GET_NAME, name);
    return !strncmp(name, "cuda", 4) && strspn(name + 4, "0123456789abcdef") == 11;
}

/* The driver also writes 8 bytes at a time to eventfds. */
static bool is_pipe(int fd) {
    struct stat status;
    return !sys(SYS_fstat, fd, &status) && S_ISFIFO(status.st_mode);
}

static uint32_t known_state(void) { return service.handshaken ? service.state : STATE_UNKNOWN; }

static void relabel(char *command, uint32_t op, uint32_t action) {
    memcpy(command, (uint32_t[]){op, action}, 2 * sizeof op);
}

static void rewrite(char *command, uint32_t op, uint32_t action) {
    memset(command, 0, COMMAND_SIZE);
    relabel(command, op, action);
}

static uint64_t inode_of(int fd) {
    struct stat status;
    return sys(SYS_fstat, fd, &status) ? 0 : status.st_ino;
}

static void end_split(struct split *split) {
    split->used = false;
    sys(SYS_close, split->ours);
}

static struct split *split_on(int fd) {
    struct split *found = NULL;
    for (struct split *s = service.splits; s < service.splits + MAX_SPLITS; s++) {
        if (s->used && inode_of(s->commands) != s->inode) end_split(s);
        if (s->used && s->commands == fd) found = s;
    }
    return found;
}

static struct split *new_split(int fd, uint32_t action) {
    char name[48];
    struct text path = TEXT(name);
    put(&path, "/proc/self/fd/");
    put_number(&path, (uint64_t)fd);
    for (struct split *s = service.splits; s < service.splits + MAX_SPLITS; s++) {
        if (s->used) continue;
        long ours = sys(SYS_openat, AT_FDCWD, name, O_WRONLY | O_CLOEXEC | O_NONBLOCK);
        if (ours < 0) break;
        *s = (struct split){true, fd, ours, inode_of(fd), action, 0};
        return s;
    }
    return NULL;
}

/* Returns whether another action follows, in which case this reply is not for the client. */
static bool continue_split(struct split *split, uint32_t *result) {
    char command[COMMAND_SIZE];
    bool follows = !*result && (split->action == ACTION_LOCK || split->action == ACTION_RESTORE);
    if (follows) split->action++;
    else if (*result && split->action == ACTION_CHECKPOINT) { /* the lock was ours: undo it */
        split->failure = *result;
        split->action = ACTION_UNLOCK;
        follows = true;
    }
    rewrite(command, OP_ACTION, split->action);
    if (follows && sys(SYS_write, split->ours, command, sizeof command) == COMMAND_SIZE)
        return true;
    if (split->failure) *result = split->failure;
    else if (follows) *result = RESULT_OPERATING_SYSTEM;
    end_split(split);
    return false;
}

/* Returns the action that the participants are to see. */
static uint32_t begin_toggle(int fd, char *command) {
    uint32_t state = known_state();
    bool back = state == STATE_CHECKPOINTED;
    uint32_t first = back ? ACTION_RESTORE : ACTION_LOCK;
    if ((back || state == STATE_RUNNING) && phase_splits_toggles() &&
        (service.split = new_split(fd, first))) {
        relabel(command, OP_ACTION, first); /* its timeout or device map stays */
        return first;
    }
    /* A refill or import has failed, and a client that only toggles must be able to try again. */
    if (state == STATE_LOCKED && (direct_is_away() || sharing_is_away())) {
        rewrite(command, OP_ACTION, ACTION_UNLOCK);
        return ACTION_UNLOCK;
    }
    return back ? ACTION_RESTORE : ACTION_CHECKPOINT;
}

static void take_message(char *command) {
    char *tail = command + CONTROL_OFFSET, folder[PATH_ROOM];
    if (memcmp(tail, CONTROL_MAGIC, sizeof CONTROL_MAGIC)) return;
    command[COMMAND_SIZE - 1] = 0;
    const char *items = tail + sizeof CONTROL_MAGIC;
    service.wanted = strcmp(items, CONTROL_MORE) ? MESSAGE : NEXT_PAGE;
    strcpy(folder, settings.record);
    if (service.wanted == MESSAGE)
        message_carry_out(phase_participants(), items, command + COMMAND_SIZE);
    if (strcmp(folder, settings.record)) {
        recorder_stop();
        recorder_start();
    }
    memset(tail, 0, COMMAND_SIZE - CONTROL_OFFSET);
}

static void take_command(int fd, char *command) {
    uint32_t words[2];
    memcpy(words, command, sizeof words);
    uint32_t op = service.op = words[0], action = words[1];
    service.wanted = NO_MESSAGE;
    if (op == OP_GET_STATE) take_message(command);
    if (op == OP_TOGGLE) action = begin_toggle(fd, command);
    if ((op == OP_TOGGLE || (op == OP_ACTION && action <= ACTION_UNLOCK)) &&
        !phase_begin(action, known_state(), command))
        rewrite(command, OP_GET_STATE, 0);
    serving = true;
}

ssize_t service_read(int fd, void *data, size_t length) {
    uint64_t start_ns = now_ns();
    ssize_t result = read(fd, data, length);
    int saved = errno;
    bool is_command = result == COMMAND_SIZE && on_service_thread() && is_pipe(fd);
    if (is_command) service.split = split_on(fd);
    /* A capture shows the pipe as the client saw it. */
    if (!is_command || !service.split) record_pipe(KIND_READ, start_ns, fd, data, result);
    if (is_command) take_command(fd, data);
    errno = saved;
    return result;
}

static void put_status(struct text *out) {
    message_put_reply(phase_participants(), out);
    put_number_field(out, "", "fast", settings.fast);
    put_number_field(out, "", "keep", settings.keep);
    put_field(out, "", "invalid", settings_invalid());
    put_number_field(out, "", "record_errno", (uint64_t)recorder_error());
    put_number_field(out, "", "huge_pages_disabled", sys(SYS_prctl, PR_GET_THP_DISABLE) == 1);
    put_field(out, "", "record", settings.record);
}

static void put_page(struct text *page, int fd) {
    put_bytes(page, CONTROL_REPLY_MAGIC, sizeof CONTROL_REPLY_MAGIC);
    if (service.wanted == NEXT_PAGE) return pages_put_next(page, fd);
    struct text reply = pages_new_reply();
    put_status(&reply);
    pages_put_first(page, fd, reply);
}

static ssize_t write_and_record(int fd, const void *data, size_t length, size_t shown) {
    uint64_t start_ns = now_ns();
    ssize_t result = write(fd, data, length);
    if (result > (ssize_t)shown) result = (ssize_t)shown;
    record_pipe(KIND_WRITE, start_ns, fd, data, result);
    return result;
}

static ssize_t write_reply(int fd, const void *data) {
    int saved = errno;
    uint32_t reply[2];
    memcpy(reply, data, sizeof reply);
    serving = false;
    service.state = reply[1];
    service.handshaken |= service.op == OP_HANDSHAKE && !reply[0];
    reply[0] = phase_end(reply[0], reply[1]);
    bool withheld = service.split && continue_split(service.split, &reply[0]);

    char buffer[ATOMIC_WRITE];
    struct text out = TEXT(buffer);
    put_bytes(&out, (const char *)reply, REPLY_SIZE);
    if (service.wanted) put_page(&out, fd);
    errno = saved;
    return withheld ? REPLY_SIZE : write_and_record(fd, buffer, out.length, REPLY_SIZE);
}

ssize_t service_write(int fd, const void *data, size_t length) {
    if (serving && length == REPLY_SIZE && is_pipe(fd)) return write_reply(fd, data);
    return write_and_record(fd, data, length, length);
}

void service_forget(void) {
    for (struct split *s = service.splits; s < service.splits + MAX_SPLITS; s++)
        if (s->used) end_split(s);
    memset(&service, 0, sizeof service);
    serving = false;
    pages_forget();
}
