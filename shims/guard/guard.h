/* The guard turns back a restore that cannot fit on the GPU, before the driver sees it: the driver
 * never tries a restore again once it has run out of memory. docs/operating.md has its rule. */
#pragma once
#include "base/path.h"

/* CUDA_ERROR_NOT_READY. The driver never gives it for a restore, so it cannot be taken for ruin. */
enum { RESULT_REFUSED = 600 };

extern const struct participant guard;
