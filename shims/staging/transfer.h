/* One of the driver's copies, done our way. */
#pragma once
#include "base/path.h"

/* Exactly one side lies in the live staging buffer. Returns how many threads shared the copy, or 0
 * if it was left to libc. */
unsigned transfer(char *to, const char *from, size_t length, bool to_staging,
                  const struct resources *resources);
