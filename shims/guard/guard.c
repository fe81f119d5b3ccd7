#include "guard/guard.h"

const struct participant guard = {0};
