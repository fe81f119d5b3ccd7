/* Which regions leave the GPU, when not all have to: those that are cheapest to bring back. */
#pragma once
#include "direct/work.h"

/* Sets `chosen` in the regions of the context that has been entered, so that with those that are
 * away already they make up its share of `wanted`. It leaves their chunks in `moves`. */
bool choose(struct work *work);
