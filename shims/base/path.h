/* The seam between following the driver's commands and acting on them.
 *
 * Each part that acts, such as a data path, is one `struct participant`, and intercept/phase.c
 * lists them. Only the service thread calls these functions. Inside a step they may take no libc
 * lock and need not keep errno. */
#pragma once
#include "base/copy.h"
#include "base/layout.h"
#include "base/sys.h"
#include "base/text.h"

/* What this process may use of the machine. It is read again for each step. */
struct resources {
    struct copier copier;
    unsigned threads;      /* for work that nothing else waits beside */
    unsigned copy_threads; /* for copies that run beside the driver's transfers */
    bool traced;
};

struct resources resources_now(void);

struct range {
    char *base;
    size_t length;
};

/* One action on its way to the driver and back. A toggle shows as the checkpoint or the restore
 * that it holds, unless a participant has it split into two steps. */
struct step {
    uint32_t action;
    uint32_t state;      /* the driver's: before the action in `before`, after it in `after` */
    uint32_t result;     /* what the client is told; valid in `after`, which may change it */
    bool answered;       /* set in `before`, with `result`, to keep the action from the driver */
    char *command;       /* on its way to the driver; valid in `before` */
    struct resources resources;
    uint64_t held_bytes; /* on all GPUs, once the guard has seen a checkpoint; 0: unknown */
};

/* Every member may be NULL. */
struct participant {
    /* In the order of the list, until one has answered the step. */
    void (*before)(struct step *step);
    /* In the opposite order, for those whose turn came before, ahead of the reply. */
    void (*after)(struct step *step);
    /* Whether it must see the lock or unlock of a toggle as a step of its own. */
    bool (*splits_toggles)(void);
    /* A client's message begins. Then its orders are carried out, and then comes the status. */
    void (*begin_message)(void);
    const struct order *orders; /* see control/order.h */
    const char *features;       /* words for what it does that has no order, with blanks between */
    void (*put_status)(struct text *out);
    /* In a forked child, which has no GPU state and none of our threads. A fork can come at any
     * moment, so what this unmaps or closes must leave our books before it is given up. */
    void (*forget)(void);
};

/* One "prefix key=value" field of the status, which checkpoint/shim/status.py reads. */
static inline void put_field(struct text *out, const char *prefix, const char *key,
                             const char *value) {
    put(out, prefix);
    put(out, key);
    put(out, "=");
    put(out, value ? value : "");
    put_bytes(out, "", 1);
}

static inline void put_number_field(struct text *out, const char *prefix, const char *key,
                                    uint64_t number) {
    char digits[24];
    struct text value = TEXT(digits);
    put_number(&value, number);
    put_field(out, prefix, key, digits);
}
