/* Backs the end of the staging buffer with a private file, and keeps only a window of that file in
 * the page cache. The buffer stays an ordinary mapping, and the paging is only advice to the
 * kernel, so what the driver reads is right whatever happens here. */
#pragma once
#include "staging/backing.h"

extern const struct backing spill_backing;

/* How much of a buffer may stay in anonymous memory, beside the window. Whole huge pages. */
size_t spill_ram_share(void);

/* Sets aside the disk space for an image of this length, for the next `spill_map`. Returns NULL,
 * also if such an image needs no file, or else why it cannot be had. */
const char *spill_reserve(size_t image);
void spill_unreserve(void);

/* Maps a new file, with all its blocks reserved, over the range. Returns NULL, or why it could
 * not; the range may then have been unmapped. */
const char *spill_map(char *base, size_t length);

/* Moves a range at the buffer's end from the file to memory, if it is in the file. While any page
 * of the file is mapped, all of its blocks stay taken. */
void spill_take_back(char *start, size_t length);

size_t spill_bytes(void);
