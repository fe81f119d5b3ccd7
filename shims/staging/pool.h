/* Splits each of the driver's copies over spinning workers. One thread calls all of this. */
#pragma once
#include "base/copy.h"

enum { POOL_MIN_COPY = 128 << 10 }; /* a smaller copy is not worth handing out */

/* Workers start with the first copy, and the caller is one of the `threads`. */
void pool_open(struct copier copier, unsigned threads);

/* Returns how many threads the copy was offered to. */
unsigned pool_copy(char *to, const char *from, size_t length, bool to_staging);

/* No worker is left afterwards. */
void pool_close(void);

void pool_forget(void); /* in a forked child, which has none of the workers */
