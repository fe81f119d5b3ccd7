/* The store as a keeper of the direct path's chunks. */
#pragma once
#include "base/keeper.h"

extern const struct keeper keeper_of_store;

/* Set while somebody else reads the chunks into the page cache, so that they are not read twice. */
extern bool keeper_reads_through_cache;
