/* The direct path: we move the program's large allocations ourselves, under the driver's own lock,
 * and leave the driver the rest. That lock does not block its service thread. */
#pragma once
#include "base/keeper.h"
#include "base/library.h"

extern const struct participant direct_path;

/* libcuda takes commands, and may or may not be initialised later. `direct_start` will tell. */
void direct_expect(void);

/* Hooks the driver's allocators if the settings ask for it. Call it before the program has
 * allocated anything. */
void direct_start(const struct library *libcuda);

bool direct_is_away(void);

/* The bytes that must be mapped again on that GPU. */
uint64_t direct_away_on(const uint8_t uuid[16]);

/* Hands whatever is away to that keeper, without the GPU. Returns NULL, or why nothing changed. */
const char *direct_move_image(const struct keeper *keeper, const struct resources *resources);
