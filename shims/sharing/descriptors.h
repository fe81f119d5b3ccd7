/* The descriptors by which programs pass memory to each other.
 *
 * They are the driver's own, so any process can import them. All are opens of one device, and we
 * tell them apart by marks that travel with the open file: F_SETOWN names the owner, and an OFD
 * lock names the memory. That lock also shows whether a copy is still open anywhere. */
#pragma once
#include "base/sys.h"

struct mark {
    uint32_t owner; /* 0: there is no mark, or its owner is dead or hidden from us */
    uint64_t id;
    bool is_placeholder;
};

uint64_t new_share_id(void); /* 0 if the kernel has no random numbers */

bool descriptor_mark(int fd, uint64_t id);
struct mark descriptor_read_mark(int fd);

/* Whether any process has one with that mark, or one is on its way. In doubt, true. */
bool descriptor_exists(uint64_t id);

/* An open descriptor keeps the old memory on the GPU, and would lead an importer to it. So while
 * that owner's memory is away, placeholders stand at the numbers of the program's descriptors. */
void descriptors_set_aside(uint32_t owner);

/* `fetch` returns a new descriptor, or one of these. Returns whether none was NOT_YET. */
enum { DESCRIPTOR_NEVER = -1, DESCRIPTOR_NOT_YET = -2 };
bool descriptors_put_back(int (*fetch)(struct mark mark));

/* How many more this process may open. */
size_t descriptors_spare(void);
