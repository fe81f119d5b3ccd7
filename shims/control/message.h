/* Carries out a client's message, and words the reply. Only the service thread calls this.
 *
 * A message is "NAME=argument" items, each ended by a NUL: orders, and settings by the names of
 * their variables. They are carried out in turn until one fails. If any name is unknown, none is.
 *
 * A reply is fields of the same form: `code`, with `failed` and `why` after a failure, then
 * `features`, and then each participant's status. */
#pragma once
#include "base/path.h"

struct participants {
    const struct participant *const *each;
    size_t count;
};

/* Up to an empty item, or to `end`, before which there is a NUL. */
void message_carry_out(struct participants all, const char *items, const char *end);

/* The reply to the last message. */
void message_put_reply(struct participants all, struct text *out);
