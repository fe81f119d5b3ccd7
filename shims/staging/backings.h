/* All the backings together. Each of these calls that function of every one. */
#pragma once
#include "staging/backing.h"

size_t backings_before_access(struct access access);
void backings_end_copying(void);
void backings_settle(const struct resources *resources);
void backings_forget(void);
