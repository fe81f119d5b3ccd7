/* Keeps chunks in the process's own memory, end to end in one mapping. They are live data, even
 * while the program runs: unlike a spare staging buffer, they are never offered to the kernel. */
#pragma once
#include "base/keeper.h"

extern const struct keeper ram_keeper;

/* Where the places count from, and the bytes that the chunks take. */
char *ram_base(void);
size_t ram_used(void);

/* Once no chunk is left, gives the memory back: in the background, where that is allowed. */
void ram_release(const struct resources *resources);

void ram_forget(void); /* in a forked child */
