#include "store/path.h"

const struct participant store_path = {0};
