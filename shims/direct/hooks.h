/* What the hooks of the driver API share. They run on the program's own threads. */
#pragma once
#include "direct/regions.h"

/* Whether new allocations should become regions. */
bool hooks_adopt(void);

/* Ends the claim on a region, if there is one, after a call that does something to it which we
 * cannot follow. If that call succeeded, the region is never moved again. Returns `result`. */
int region_leave_shared(struct region *region, int result);

/* The program has no more use for a claimed region, which is no longer mapped. Ends the claim. */
int region_release(struct region *region);

/* Waits for the kernels that may still use memory, as cuMemFree does. */
void await_kernels(const struct context *context);

/* A bit for each other GPU that has been given access to that one's memory. */
uint32_t backed_peers_of(int device);

/* The first call that failed on backed memory and might have worked on the driver's, or NULL. */
const char *hooks_refused_call(void);

/* For an argument of a function that we do not know, which might share whatever it is given. If it
 * is a token or an address of a region, that region is never moved again. Returns the argument for
 * the driver, which would take a token for a pointer. */
uint64_t hooks_vet_argument(uint64_t argument);

/* The context has ended, and its allocations end with it. */
void backed_free_all(const struct context *context);

void backed_forget(void); /* in a forked child */
