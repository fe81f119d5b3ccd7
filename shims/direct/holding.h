/* The service thread's hold on the regions that it may move, and on their contexts. */
#pragma once
#include "direct/work.h"

/* Holds all that can be moved now, and returns their bytes. The rest is left to the driver. */
uint64_t hold_regions(void);

/* Lets go of all of them. None may be away. */
void let_go_of_regions(void);

/* Those of them that are still on the GPU. */
uint64_t held_on_gpu(void);

/* Has the keeper drop what it has of regions. What is away it always keeps. */
enum dropping { OF_THOSE_NOT_HELD, OF_ALL_ON_THE_GPU };
void drop_chunks(const struct keeper *keeper, enum dropping which);

#define EACH_HELD_CONTEXT(c) EACH_CONTEXT(c) if (c->claim == service_thread)
