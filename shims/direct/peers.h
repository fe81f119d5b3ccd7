/* What the direct path needs to know of memory that is shared with other processes. sharing/, which
 * lies above it, defines these functions, and the hooks of the calls that export and import. */
#pragma once
#include "direct/regions.h"

/* The program has no more use for a claimed region that is `shared`. Returns whether its physical
 * memory may go. If not, sharing/ releases it once the others have done with it. */
bool peers_let_go(struct region *region);

/* The rest is for the service thread. */

/* Before a park: gets the peers' leave to move what is shared, if they give it. */
void peers_before_park(void);

/* Nothing is away, or no longer. */
void peers_may_return(void);

/* Whether the regions that are `shared` may move now. */
bool peers_allow_moves(void);
