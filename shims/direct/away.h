/* What can be done with the held regions' chunks while they are away, without the GPU. */
#pragma once
#include "direct/work.h"

/* The address of a `struct away_table` that describes them, or NULL. */
const void *away_describe(const struct keeper *keeper);

/* More is away now, or it is kept elsewhere. */
void away_changed(void);

/* "ADDRESS:HEX": bytes that the next refill writes, once it has checked the memory. Returns NULL,
 * or why not. */
const char *away_add_patch(const char *order);
bool away_apply_patches(struct work *work);

/* Returns NULL once `to` has them all and `from` has none. Otherwise nothing has changed. */
const char *away_move(const struct keeper *from, const struct keeper *to,
                      const struct resources *resources);

/* The memory is back, or this is a forked child. */
void away_forget(void);
