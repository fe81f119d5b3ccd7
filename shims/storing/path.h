/* Sends a process's image to its store: the direct path's chunks, and the staging buffer. */
#pragma once
#include "base/path.h"

extern const struct participant store_path;
