/* The way in: maps the regions that are away again, fills them, and checks them against their digests. */
#pragma once
#include "direct/work.h"

/* After a failure, they are all away as before, and it can be tried again. */
bool refill(struct work *work);
