/* The owner's side: which of this process's regions are shared, and who holds them. */
#pragma once
#include "direct/regions.h"
#include "sharing/links.h"

/* What stands in the 64 bytes of a legacy handle, for memory that the direct path backs. */
struct legacy_name {
    uint64_t magic, id, length;
    uint32_t owner, pieces;
};
#define LEGACY_MAGIC 0x6370697470636b63ull

/* For the program's threads. */

/* Both call the driver's function if the memory is not ours to follow. */
int export_descriptor(void *shareable, uint64_t handle, int type, uint64_t flags);
int export_legacy(struct legacy_handle *handle, uint64_t address);

/* Whether nobody else has a use for a claimed region any more. */
bool exports_may_release(const struct region *region);

/* For the thread that answers. */

enum reply exports_hold(const struct link *link, struct message *message);
enum reply exports_new_descriptor(struct share_name name, int *descriptor);
void exports_let_go(const struct link *link, struct share_name name);
void exports_let_go_of_all(const struct link *link);

/* Releases what the program has freed and nobody else has any more. */
void exports_collect(void);

/* For the service thread. */

struct export_facts {
    uint64_t bytes;
    size_t count;
    bool as_fabric;
    bool by_descriptor; /* the program was given one, which any process could have imported */
    /* It was given one that no peer has imported and that is closed now, so that an outsider may
     * have: of any memory, and of memory on the host. */
    bool unclaimed, unclaimed_on_host;
};
struct export_facts exports_describe(bool with_unclaimed);

bool exports_are_held_by(const struct link *link);
bool exports_have_open_descriptors(void);

/* From now on nobody gets a hold or a descriptor. */
void exports_withdraw(void);

/* Exports everything ahead, since the thread that answers cannot while the process is locked.
 * Returns the driver's first failure, after which it can be called again. */
int exports_offer(void);
void exports_end_offer(void); /* the process runs */

void exports_forget(void); /* in a forked child */
