/* The first thing that went wrong in a piece of work on the store. */
#pragma once
#include "base/path.h"

/* Notes "`what` `name`", with `error` as a system call returned it or 0. Any thread may call this.
 * It returns false. */
bool trouble(const char *what, const char *name, long error);

bool in_trouble(void);

/* NULL if there is none. For the service thread, once its workers are idle. */
const char *trouble_text(void);
int trouble_errno(void);
void trouble_clear(void);
void trouble_put_status(struct text *out);
