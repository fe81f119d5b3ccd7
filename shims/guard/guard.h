#pragma once
#include "base/path.h"

extern const struct participant guard;
