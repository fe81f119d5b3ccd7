/* The service thread and its pipes. It logs each command in the world's file "commands.PID", and
 * each change in "history.PID": the time, the state, the bytes on the GPU and the result.
 *
 * With the fault "no-persistence", a restore needs another living process to have called cuInit. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <time.h>

#include "protocol.h"
#include "standin.h"

enum { MAX_CLIENTS = 128 }; /* one that is killed while it connects keeps its place for ever */
enum { NOT_INITIALIZED = 3 };

static int requests[2], replies[2];
static struct client {
    bool used;
    int commands[2], answers[2]; /* the client's ends stay open here until its handshake */
} clients[MAX_CLIENTS];

static int lock(uint32_t timeout_ms) {
    hold("hold-lock"); /* this one outlasts its timeout */
    for (uint32_t waited = 0; fault("long-kernel") || standin_awaits_ranks(); waited += 2) {
        if (timeout_ms && waited >= timeout_ms) return NOT_READY;
        usleep(2000);
    }
    if (fault("die-lock")) raise(SIGKILL);
    return fault("fail-lock") ? (int)world_number("result", OS_ERROR) : OK;
}

static int unlock(void) {
    static unsigned tries;
    hold("hold-unlock");
    if (fault("die-unlock")) raise(SIGKILL);
    return fault("fail-unlock") || (fault("flaky-unlock") && !tries++) ? OS_ERROR : OK;
}

/* A map must name the GPU that the process was on, and lead to one that exists. */
static int restore_by_map(const uint32_t *command) {
    const uint8_t *pair = (const uint8_t *)(command + 4);
    pid_t initialised = world_number("initialised", getpid());
    if (fault("no-persistence") && (initialised == getpid() || kill(initialised, 0)))
        return NOT_INITIALIZED;
    if (!command[3]) return restore(current_gpu);
    for (uint32_t i = 0; i < command[3] && i < (COMMAND_SIZE - 16) / 32; i++, pair += 32)
        if (0xffu - pair[15] == current_gpu && 0xffu - pair[31] < world_number("gpus", 1))
            return restore(0xff - pair[31]);
    return INVALID;
}

/* The faults "state-3" to "state-9" put it in a state of newer drivers, or an unheard-of one. */
static int shown_state(void) {
    char word[] = "state-3";
    for (; fault("state-") && word[6] <= '9'; word[6]++)
        if (fault(word)) return word[6] - '0';
    return state;
}

static int act(uint32_t action, const uint32_t *command) {
    static const int from[] = {RUNNING, LOCKED, CHECKPOINTED, LOCKED};
    static const int to[] = {LOCKED, CHECKPOINTED, LOCKED, RUNNING};
    if (action > 3) return INVALID;
    if (shown_state() != from[action]) return WRONG_STATE;
    int result = action == 0   ? lock(command[2])
                 : action == 1 ? checkpoint()
                 : action == 2 ? restore_by_map(command)
                               : unlock();
    if (!result) state = to[action];
    return result;
}

static int toggle(const uint32_t *command) {
    uint32_t first = state == CHECKPOINTED ? 2 : 0;
    int result = act(first, command);
    return result ? result : act(first + 1, command);
}

static void close_client_ends(struct client *client) {
    if (client->commands[1] < 0) return;
    close(client->commands[1]);
    close(client->answers[0]);
    client->commands[1] = -1;
}

static void add_to_history(uint32_t result) {
    static char last[64];
    char text[512], now[64];
    unsigned long held = 0;
    struct timespec time;
    sscanf(read_world("tenant", true, text), "%*u %lu", &held);
    snprintf(now, sizeof now, "%d %lu %u", state, held, result);
    if (!strcmp(now, last)) return;
    strcpy(last, now);
    clock_gettime(CLOCK_MONOTONIC, &time);
    int length = snprintf(text, sizeof text, "%ld%09ld %s\n", time.tv_sec, time.tv_nsec, now);
    int file = open_in_world("history", true, O_WRONLY | O_CREAT | O_APPEND);
    if (pwrite(file, text, length, 0) < 0) abort();
    close(file);
}

static void serve(struct client *client) {
    uint32_t command[COMMAND_SIZE / 4], reply[2] = {OK};
    if (read(client->commands[0], command, sizeof command) != sizeof command) {
        close_client_ends(client);
        close(client->commands[0]);
        close(client->answers[1]);
        client->used = false;
        return;
    }
    int log = open_in_world("commands", true, O_WRONLY | O_CREAT | O_APPEND);
    if (pwrite(log, command, sizeof command, 0) < 0) abort();
    close(log);
    if (command[0] == OP_HANDSHAKE) close_client_ends(client);
    else if (command[0] == OP_ACTION) reply[0] = act(command[1], command);
    else if (command[0] == OP_TOGGLE) reply[0] = toggle(command);
    else if (command[0] != OP_GET_STATE) reply[0] = INVALID;
    reply[1] = shown_state();
    publish_holdings(state != CHECKPOINTED);
    add_to_history(reply[0]);
    if (write(client->answers[1], reply, sizeof reply) < 0) return; /* it left: no harm */
}

static void accept_client(void) {
    uint32_t word;
    if (read(requests[0], &word, sizeof word) != sizeof word || word != OP_CONNECT) return;
    for (struct client *client = clients; client < clients + MAX_CLIENTS; client++) {
        if (client->used) continue;
        if (pipe2(client->commands, O_CLOEXEC) || pipe2(client->answers, O_CLOEXEC)) abort();
        client->used = true;
        uint32_t reply[2] = {client->answers[0], client->commands[1]};
        if (write(replies[1], reply, sizeof reply) < 0) abort();
        return;
    }
}

static void *service(void *unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (;;) {
        struct pollfd fds[MAX_CLIENTS + 1] = {[MAX_CLIENTS] = {requests[0], POLLIN, 0}};
        for (int i = 0; i < MAX_CLIENTS; i++)
            fds[i] = (struct pollfd){clients[i].used ? clients[i].commands[0] : -1, POLLIN, 0};
        poll(fds, MAX_CLIENTS + 1, -1);
        for (int i = 0; i < MAX_CLIENTS; i++)
            if (fds[i].revents) serve(&clients[i]);
        if (fds[MAX_CLIENTS].revents) accept_client();
    }
    return unused;
}

static void *idle(void *unused) {
    for (;;) pause();
    return unused;
}

void start_service(void) {
    char name[32];
    pthread_t thread;
    memset(clients, 0, sizeof clients);
    if (fault("no-persistence")) {
        int file = open_in_world("initialised", false, O_WRONLY | O_CREAT | O_TRUNC);
        dprintf(file, "%d", getpid());
        close(file);
    }
    if (pipe2(requests, O_CLOEXEC) || pipe2(replies, O_CLOEXEC)) abort();
    pthread_create(&thread, NULL, idle, NULL);
    pthread_setname_np(thread, "cuda-EvtHandlr");
    pthread_create(&thread, NULL, service, NULL);
    snprintf(name, sizeof name, "cuda%011lx", (unsigned long)requests[1] << 22 | replies[0]);
    pthread_setname_np(thread, name);
}
