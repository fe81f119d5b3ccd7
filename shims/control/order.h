/* What a client can tell the shim to do, and what it hears back. */
#pragma once
#include <stddef.h>

/* Clients act on the code, and show the reason to people. checkpoint/shim/codes.py has the same. */
enum code {
    CODE_OK,
    CODE_UNKNOWN,     /* this shim has no order of that name */
    CODE_INVALID,     /* the argument makes no sense */
    CODE_WRONG_STATE, /* it can be done in another state of the process */
    CODE_UNABLE,      /* it cannot be done for this process, and nothing was tried */
    CODE_NO_ROOM,     /* in memory, on the GPU or on a disk */
    CODE_DAMAGED,     /* stored data is wrong or missing */
    CODE_FAILED,      /* anything else that was tried and went wrong */
};

struct answer {
    enum code code;
    const char *why; /* NULL with CODE_OK. It must last until the reply is written */
};
#define DONE ((struct answer){CODE_OK, NULL})
#define FAILURE(code, why) ((struct answer){(code), (why)})

/* A failure of that kind if there is a reason for one. */
static inline struct answer done_unless(const char *why, enum code code) {
    return why ? FAILURE(code, why) : DONE;
}

/* One row of a participant's table, which ends with a row of zeros. A client sends "NAME=argument".
 * Snapshots carry their shim, so a name keeps its meaning for good: a new meaning needs a new name.
 * If several participants list a name, each of them carries it out. */
struct order {
    const char *name;
    struct answer (*carry_out)(const char *argument); /* on the service thread */
};
