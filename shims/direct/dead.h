/* Memory whose contents the program says that it no longer needs, such as a cache that it has
 * emptied. Whole chunks of it are neither moved nor kept, and come back as zeros. The exported
 * functions in dead.c are how it says so; docs/direct.md describes them. */
#pragma once
#include "direct/regions.h"

/* The rest is for the service thread. */

/* Sets `dropped` in the held regions that are on the GPU, to what is dead now. With `or_ever` it
 * takes what was last dead there, which is not worth copying ahead. */
void dead_note(bool or_ever);

/* The bytes still on the GPU that were dropped when the regions were held, or else were dead when
 * they were last marked. It is an estimate, since the program may be running. */
uint64_t dead_on_gpu(void);

/* Asks the program to empty its cache, and waits for its answer. Returns NULL, or why not. */
const char *dead_ask(uint64_t patience_ns);

/* Whether a thread of the program's takes such requests, or it has said why none does. */
bool dead_is_heard(void);

void dead_forget(void); /* in a forked child */
