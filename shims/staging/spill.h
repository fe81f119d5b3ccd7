/* Backs the end of the staging buffer with a private file, and keeps only a window of that file in
 * the page cache. The buffer stays an ordinary mapping, and the paging is only advice to the
 * kernel, so what the driver reads is right whatever happens here. */
#pragma once
#include "staging/backing.h"

extern const struct backing spill_backing;

/* How much of a buffer may stay in anonymous memory, beside the window. Whole huge pages. */
size_t spill_ram_share(void);

/* Maps a new file, with all its blocks reserved, over the range. Returns NULL, or why it could
 * not; the range may then have been unmapped. */
const char *spill_map(char *base, size_t length);

size_t spill_bytes(void);
