/* Hands out a reply of any size in pages. Only the service thread calls this.
 *
 * The service thread must never wait for a client, so each write fits a pipe in one piece. A page is
 * a `struct page_header` and then the reply's next bytes. The rest waits here until the client asks
 * for it on the same pipe, with a message that is only CONTROL_MORE. */
#pragma once
#include "base/path.h"

/* An empty reply, which grows as it is written. Pass it to `pages_put_first`. */
struct text pages_new_reply(void);

/* `client` tells one connection from another. A header whose `length` is 0 says that there was no
 * memory for the reply, or that nothing waits for this client. */
void pages_put_first(struct text *page, int client, struct text reply);
void pages_put_next(struct text *page, int client);

void pages_forget(void); /* in a forked child */
