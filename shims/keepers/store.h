/* The store as a keeper of the direct path's chunks. */
#pragma once
#include "base/keeper.h"

extern const struct keeper keeper_of_store;

/* That one, or NULL if the process has no store, so that its chunks are to stay in memory. */
const struct keeper *store_keeper(void);

/* Set while somebody else reads the chunks into the page cache, so that they are not read twice. */
extern bool keeper_reads_through_cache;
