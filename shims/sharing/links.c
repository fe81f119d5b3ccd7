#include "sharing/links.h"

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "base/text.h"

enum { VERSION = 1 };

struct link links[MAX_LINKS];

static struct {
    int events, listener;
    claim listening, linking;
} self = {.events = -1, .listener = -1};

static void close_if_open(int fd) {
    if (fd >= 0) sys(SYS_close, fd);
}

/* It leaves our books first, since a fork can come at any moment. */
static void close_and_clear(int *fd) {
    close_if_open(__atomic_exchange_n(fd, -1, __ATOMIC_SEQ_CST));
}

struct address {
    struct sockaddr_un name;
    socklen_t length;
};

static struct address address_of(uint32_t pid) {
    struct address address = {.name.sun_family = AF_UNIX};
    struct stat pid_namespace = {0};
    struct text name = {.start = address.name.sun_path + 1, .room = 64};
    sys(SYS_newfstatat, AT_FDCWD, "/proc/self/ns/pid", &pid_namespace, 0);
    put(&name, "ckptscope/");
    put_number(&name, pid_namespace.st_ino);
    put(&name, "/");
    put_number(&name, pid);
    address.length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + name.length);
    return address;
}

union descriptor_room {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

/* Returns 0 or -errno. It waits a while for a full queue. */
static long send_message(int fd, struct message message, int descriptor, struct address *to) {
    union descriptor_room room = {
        {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct iovec data = {&message, sizeof message};
    struct msghdr all = {.msg_iov = &data, .msg_iovlen = 1};
    message.version = VERSION;
    memcpy(CMSG_DATA(&room.header), &descriptor, sizeof descriptor);
    if (to) all.msg_name = &to->name, all.msg_namelen = to->length;
    if (descriptor >= 0) all.msg_control = &room, all.msg_controllen = sizeof room;
    long result;
    for (uint64_t began = now_ns();
         (result = sys(SYS_sendmsg, fd, &all, MSG_DONTWAIT | MSG_NOSIGNAL)) == -EAGAIN &&
         now_ns() - began < PEER_PATIENCE_NS;)
        nap(100 * MICROSECOND);
    return result < 0 ? result : 0;
}

/* Returns REPLY_YES with a message, REPLY_SILENT if none waits, or REPLY_GONE. */
static enum reply receive_message(int fd, struct message *message, int *descriptor) {
    union descriptor_room room;
    struct iovec data = {message, sizeof *message};
    struct msghdr all = {.msg_iov = &data,
                         .msg_iovlen = 1,
                         .msg_control = &room,
                         .msg_controllen = CMSG_LEN(sizeof(int))};
    long got = sys(SYS_recvmsg, fd, &all, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    *descriptor = -1;
    if (got == -EAGAIN || got == -EINTR) return REPLY_SILENT;
    if (got >= 0 && all.msg_controllen >= CMSG_LEN(sizeof(int)) &&
        room.header.cmsg_type == SCM_RIGHTS)
        memcpy(descriptor, CMSG_DATA(&room.header), sizeof *descriptor);
    if (got == sizeof *message && message->version == VERSION) return REPLY_YES;
    close_and_clear(descriptor);
    return REPLY_GONE;
}

/* Replies to earlier questions, which were given up on, are thrown away. */
static enum reply await_reply(int fd, struct message *message, int *descriptor,
                              uint64_t patience_ns) {
    uint32_t sequence = message->sequence;
    for (uint64_t began = now_ns(); now_ns() - began < patience_ns;) {
        struct pollfd readable = {fd, POLLIN, 0};
        struct timespec moment = {0, 100 * MILLISECOND};
        int received;
        sys(SYS_ppoll, &readable, 1, &moment);
        enum reply reply = receive_message(fd, message, &received);
        if (reply == REPLY_GONE) return reply;
        bool is_ours = reply == REPLY_YES && message->sequence == sequence;
        if (is_ours && descriptor) *descriptor = received;
        else close_if_open(received);
        if (is_ours) return message->what;
    }
    return REPLY_SILENT;
}

static bool make_pair(int pair[static 2]) {
    return !sys(SYS_socketpair, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair);
}

/* The process that made a socket pair. Anybody can read the names of shares in /proc/locks, so
 * this is 0 for another user's. */
static uint32_t maker_of(int fd) {
    struct ucred maker;
    socklen_t length = sizeof maker;
    bool known = !sys(SYS_getsockopt, fd, SOL_SOCKET, SO_PEERCRED, &maker, &length);
    return known && maker.uid == (uid_t)sys(SYS_geteuid) ? (uint32_t)maker.pid : 0;
}

static bool watch(int fd, struct link *link) {
    struct epoll_event event = {EPOLLIN, {.ptr = link}};
    return !sys(SYS_epoll_ctl, self.events, EPOLL_CTL_ADD, fd, &event);
}

/* A child may have a copy, so closing it would not be enough. */
static void unwatch(int fd) { sys(SYS_epoll_ctl, self.events, EPOLL_CTL_DEL, fd, NULL); }

/* It has one user. After a failure the descriptors are still the caller's. */
static struct link *new_link(uint32_t pid, bool to_owner, int asking, int answering) {
    EACH_LINK(link) {
        if (!atomic_compare_exchange_strong(&link->state, &(int){LINK_FREE}, LINK_NEW)) continue;
        link->users++;
        link->pid = pid;
        link->to_owner = to_owner;
        link->asking = asking;
        link->answering = answering;
        link->recalled = 0;
        link->absent = false;
        link->state = LINK_OPEN;
        if (watch(answering, link)) return link;
        link->users--;
        link->state = LINK_FREE;
        break;
    }
    return NULL;
}

/* Sends one end of a new pair to that process, and awaits the reply on the other. The caller
 * closes `ours` and `theirs`, which are -1 where there is none. */
static enum reply greet(uint32_t pid, enum question question, int *ours, int *theirs) {
    struct address address = address_of(pid);
    struct message message = {.what = question};
    int pair[2];
    *ours = *theirs = -1;
    if (!make_pair(pair)) return REPLY_SILENT;
    *ours = pair[0];
    int sender = (int)sys(SYS_socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    long failure = send_message(sender, message, pair[1], &address);
    close_if_open(sender);
    close_if_open(pair[1]);
    return failure ? REPLY_GONE : await_reply(*ours, &message, theirs, PEER_PATIENCE_NS);
}

enum reply ask_by_name(uint32_t pid, enum question question) {
    int ours, theirs;
    enum reply reply = greet(pid, question, &ours, &theirs);
    close_if_open(ours);
    close_if_open(theirs);
    return reply;
}

bool link_take(struct link *link) {
    if (link->state != LINK_OPEN) return false;
    link->users++;
    if (link->state == LINK_OPEN) return true;
    link->users--;
    return false;
}

void link_put(struct link *link) { link->users--; }

static bool has_hung_up(const struct link *link) {
    struct pollfd state = {link->asking, 0, 0};
    return sys(SYS_ppoll, &state, 1, &(struct timespec){0}) > 0;
}

static struct link *find_or_make(uint32_t pid) {
    int ours, theirs;
    if (self.listener < 0) return NULL; /* nobody here would answer its questions */
    EACH_LINK(link) {
        if (!link_take(link)) continue;
        if (link->to_owner && link->pid == pid && !has_hung_up(link)) return link;
        link_put(link);
    }
    bool agreed = greet(pid, ASK_LINK, &ours, &theirs) == REPLY_YES && maker_of(theirs) == pid;
    struct link *link = agreed ? new_link(pid, true, ours, theirs) : NULL;
    if (!link) close_if_open(ours), close_if_open(theirs);
    return link;
}

struct link *link_to_owner(uint32_t pid) {
    claim_wait(&self.linking, &pid);
    struct link *link = find_or_make(pid);
    self.linking = NULL;
    return link;
}

enum reply link_ask(struct link *link, struct message *message, int *descriptor,
                    uint64_t patience_ns) {
    if (descriptor) *descriptor = -1;
    claim_wait(&link->turn, message);
    message->sequence = ++link->sequence;
    long failure = send_message(link->asking, *message, -1, NULL);
    enum reply reply = failure == -EPIPE || failure == -ECONNRESET ? REPLY_GONE : REPLY_SILENT;
    if (!failure) reply = await_reply(link->asking, message, descriptor, patience_ns);
    link->turn = NULL;
    return reply;
}

void link_tell(struct link *link, struct message message) {
    send_message(link->asking, message, -1, NULL);
}

/* The other side then closes its ends, and so we learn of it as of any other end. */
void link_hang_up(struct link *link) { sys(SYS_shutdown, link->asking, SHUT_RDWR); }

bool links_listen(void) {
    struct address address = address_of((uint32_t)sys(SYS_getpid));
    claim_wait(&self.listening, &address);
    if (self.events < 0) self.events = (int)sys(SYS_epoll_create1, EPOLL_CLOEXEC);
    if (self.listener < 0) {
        self.listener = (int)sys(SYS_socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        if (sys(SYS_bind, self.listener, &address.name, address.length) ||
            !watch(self.listener, NULL))
            close_and_clear(&self.listener);
    }
    bool listens = self.listener >= 0;
    self.listening = NULL;
    return listens;
}

void links_stop_listening(void) {
    claim_wait(&self.listening, &self);
    if (self.listener >= 0) unwatch(self.listener);
    close_and_clear(&self.listener);
    self.listening = NULL;
}

/* Returns whether a link has taken `theirs`. */
static bool accept_link(int theirs) {
    uint32_t pid = maker_of(theirs);
    int pair[2];
    if (!pid || !make_pair(pair)) return false;
    struct link *link = new_link(pid, false, pair[0], theirs);
    if (link) {
        send_message(theirs, (struct message){.what = REPLY_YES}, pair[1], NULL);
        link_put(link);
    } else {
        close_if_open(pair[0]);
    }
    close_if_open(pair[1]);
    return link;
}

static void serve_greeting(const struct answerer *answerer) {
    struct message message;
    int theirs;
    claim_wait(&self.listening, &message);
    receive_message(self.listener, &message, &theirs);
    self.listening = NULL;
    if (theirs < 0 || (message.what == ASK_LINK && accept_link(theirs))) return;
    /* Anybody may ask this, so it must not wait for them. */
    if (message.what == ASK_STRANGERS) {
        message.what = answerer->has_strangers() ? REPLY_YES : REPLY_NO;
        sys(SYS_sendto, theirs, &message, sizeof message, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
    close_if_open(theirs);
}

static void serve_link(const struct answerer *answerer, struct link *link) {
    struct message message;
    int descriptor;
    enum reply got = receive_message(link->answering, &message, &descriptor);
    close_if_open(descriptor);
    if (got == REPLY_GONE) {
        unwatch(link->answering);
        close_and_clear(&link->answering);
        link_hang_up(link);
        link->state = LINK_ENDED;
        answerer->ended(link);
    } else if (got == REPLY_YES) {
        bool expects_reply = message.what != TELL_LET_GO && message.what != TELL_BACK;
        descriptor = answerer->answer(link, &message);
        if (expects_reply) send_message(link->answering, message, descriptor, NULL);
        close_if_open(descriptor);
    }
}

void links_serve(const struct answerer *answerer, int timeout_ms) {
    struct epoll_event event;
    long count = sys(SYS_epoll_pwait, self.events, &event, 1, timeout_ms);
    if (count < 0 && count != -EINTR) nap(100 * MILLISECOND); /* the program has closed it */
    if (count > 0 && event.data.ptr) serve_link(answerer, event.data.ptr);
    else if (count > 0) serve_greeting(answerer);
    EACH_LINK(link) {
        if (link->state != LINK_ENDED || link->users) continue;
        close_and_clear(&link->asking);
        link->state = LINK_FREE;
    }
}

void links_forget(void) {
    EACH_LINK(link) {
        if (link->state != LINK_OPEN && link->state != LINK_ENDED) continue;
        close_if_open(link->asking);
        close_if_open(link->answering);
    }
    close_if_open(self.events);
    close_if_open(self.listener);
    memset(links, 0, sizeof links);
    self = (__typeof__(self)){.events = -1, .listener = -1};
}
