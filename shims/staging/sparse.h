/* Gives the pages of zeros in an image back to the kernel while the driver is still filling it.
 *
 * Faulting only the pages that get data made a cycle three times slower: every worker then fights
 * for one page table. So a window ahead of the copies is faulted in as huge pages, and what lies
 * behind them is trimmed by its content, which cannot change what the buffer reads as. */
#pragma once
#include "staging/backing.h"

extern const struct backing sparse_backing;

/* Gives it this part of a fresh buffer. */
void sparse_begin(struct range buffer);
