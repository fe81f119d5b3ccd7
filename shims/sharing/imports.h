/* The importer's side. An import whose owner we know can be given up and made anew under the same
 * token and addresses. Any other is a stranger, and could never be restored. */
#pragma once
#include "direct/regions.h"
#include "sharing/links.h"

/* Kinds of memory, as bits. */
enum { ON_GPUS = 1, ON_THE_HOST = 2 };

/* For the program's threads. */

int import_descriptor(uint64_t *handle, void *shareable, int type);
int import_legacy(uint64_t *address, struct legacy_handle handle, unsigned flags,
                  int (*real)(uint64_t *, struct legacy_handle, unsigned));
int import_close_legacy(uint64_t address);
void import_note_multicast(uint64_t handle);

/* The program has no more use for that claimed region. */
void import_end(const struct region *region);

/* For any thread. */

struct import_facts {
    uint64_t bytes, lost_bytes;
    bool strangers, multicast, fabric;
    bool fixed;          /* one has been given to a function that we cannot follow */
    uint32_t dead_owner; /* of one that is still mapped, or 0 */
};
struct import_facts imports_describe(void);
bool imports_exist_from(const struct link *link);

/* For the service thread, while no thread of the program's is past the gate. */

/* Unmaps and releases those kinds of memory from that owner. Returns the driver's failure. */
int imports_give_up(const struct link *link, unsigned kinds);

/* Notes that the owner has replaced those kinds, though we may still have the old memory. */
void imports_outdate(const struct link *link, unsigned kinds);

/* Imports again all that was given up or is outdated. Returns 0, the driver's failure, or
 * RESULT_NOT_READY with the owner that is not back yet. What went with its owner stays unmapped. */
int imports_renew(uint32_t *awaited);

void imports_forget(void); /* in a forked child */
