/* An append-only log in a shared file mapping, one for each process. It takes no lock, so any
 * thread or signal handler may append, and whatever was written survives a kill. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "base/layout.h"

/* Returns 0 or an errno. Nothing can be appended until `segment_publish`. */
int segment_create(const char *folder);
void segment_publish(void);

/* The last thread that is still writing unmaps it. */
void segment_close(void);
void segment_forget(void); /* in a forked child: the parent goes on using the file */

/* Every use of the functions below stands between these two. False: nothing is recorded. */
bool segment_enter(void);
void segment_leave(void);

/* A zeroed row with `room` bytes behind it, or NULL, in which case a drop is counted. */
struct row *segment_append(size_t room);
