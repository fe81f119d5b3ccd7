/* The lines between a process that owns shared memory and those that have imported it.
 *
 * A link is two unnamed socket pairs, one for each side's questions. So its end tells of a death,
 * and CRIU carries it into a replica. Only the first greeting goes to a name, which is that of the
 * pid and its namespace. */
#pragma once
#include "direct/claim.h"

enum { MAX_LINKS = 128 };

/* One physical allocation, among all that any process shares. */
struct share_name {
    uint64_t id;    /* random */
    uint32_t piece; /* the pieces of one cuMemAlloc have one id */
};

enum question {
    /* To a process's name. */
    ASK_LINK,
    ASK_STRANGERS, /* REPLY_YES if it has imports whose owner it does not know */
    /* From an importer. */
    ASK_HOLD,       /* keep it for me; `flags` is 1 if I have the program's own descriptor */
    ASK_DESCRIPTOR, /* a new one */
    TELL_LET_GO,
    ASK_LEAVE, /* I give my imports up for now, if you are locked */
    TELL_BACK,
    /* From an owner. */
    ASK_RECALL, /* if you are locked, import the kinds of memory in `flags` anew before you run */
};

enum reply {
    REPLY_YES,
    REPLY_NO,
    REPLY_NOT_YET,
    REPLY_GONE,  /* made up here: the link has ended */
    REPLY_SILENT /* made up here: nothing came in time */
};

struct message {
    uint32_t version, sequence;
    uint32_t what; /* a question or a reply */
    uint32_t flags;
    struct share_name name;
    uint64_t length;
};

enum link_state { LINK_FREE, LINK_NEW, LINK_OPEN, LINK_ENDED };

struct link {
    atomic_int state;
    atomic_uint users; /* it is not used for another process while it has any */
    uint32_t pid;
    bool to_owner; /* we import, and it owns */
    int asking, answering;
    claim turn; /* to ask */
    uint32_t sequence;
    atomic_uint recalled; /* to an owner: the flags of its ASK_RECALL */
    atomic_bool absent;   /* the importer has given up what it had, and is not back yet */
};

extern struct link links[MAX_LINKS];
#define EACH_LINK(l) for (struct link *l = links; l < links + MAX_LINKS; l++)

#define FOREVER UINT64_MAX
#define PEER_PATIENCE_NS (2 * SECOND)

/* Each of these two makes the caller a user, until `link_put`. */
struct link *link_to_owner(uint32_t pid); /* made if need be; NULL if it does not answer */
bool link_take(struct link *link);        /* false if it is not open */
void link_put(struct link *link);

/* The reply replaces the question. `descriptor` may be NULL, and otherwise gets one or -1. */
enum reply link_ask(struct link *link, struct message *message, int *descriptor,
                    uint64_t patience_ns);
void link_tell(struct link *link, struct message message);
void link_hang_up(struct link *link);

/* One question to a process that may have no link with us. */
enum reply ask_by_name(uint32_t pid, enum question question);

/* A name in a snapshot would be taken by its first replica, so a checkpointed process has none. */
bool links_listen(void);
void links_stop_listening(void);

/* For the one thread that answers. */
struct answerer {
    bool (*has_strangers)(void);
    /* Turns a question into its reply. Returns a descriptor to send and close, or -1. */
    int (*answer)(struct link *link, struct message *message);
    void (*ended)(struct link *link);
};
void links_serve(const struct answerer *answerer, int timeout_ms);

void links_forget(void); /* in a forked child */
