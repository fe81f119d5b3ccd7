/* The way out: brings the keeper's copy of the held regions up to date, or of as many as are
 * `wanted`. */
#pragma once
#include "direct/work.h"

/* With the process locked. It leaves the memory on the GPU. */
bool save(struct work *work);

/* With the program running. What is kept of each chunk is what it held at some moment, along with
 * the digest of just that, so a later `save` sees whatever has changed since. */
bool save_ahead(struct work *work);

/* Gives up the GPU's memory of those that were saved. One that cannot be unmapped is let go, for
 * the driver to save. */
void unmap_regions(struct work *work);
