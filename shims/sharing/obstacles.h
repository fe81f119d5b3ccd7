/* What would keep a process that shares memory from being brought back. For the service thread.
 *
 * Each function returns whether it has found something, and then writes a clause about "it". */
#pragma once
#include "base/text.h"

/* Imports and objects that cannot be made anew. */
bool holds_what_cannot_return(struct text *why);

/* A process that may have imported our memory without telling us. It would be left with the old
 * memory, and neither side would notice. */
bool may_have_outsider(struct text *why);
