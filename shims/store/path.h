/* The store: a folder that keeps images in place of this process's memory. */
#pragma once
#include "base/keeper.h"
#include "base/path.h"

extern const struct participant store_path;

/* The keeper for the chunks that leave the GPU now, or NULL if they are to stay in memory. */
const struct keeper *store_keeper(void);
