#include "direct/path.h"

const struct participant direct_path = {0};
