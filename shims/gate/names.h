/* What we know of the driver's functions, by their names. */
#pragma once
#include <stdbool.h>

/* Whether it belongs to the driver API, and its calls could depend on the program's GPU memory.
 * That is so for every name that we do not know. */
bool must_wait(const char *name);

/* Whether it is of a family that neither takes a handle of memory nor shares memory. */
bool shares_nothing(const char *name);
