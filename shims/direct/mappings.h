/* Where the program has mapped the regions that it knows by a handle, and with what access. */
#pragma once
#include "direct/regions.h"

/* The atomic members may be read to find a mapping. All else needs the region's claim. */
struct mapping {
    _Atomic(struct region *) region; /* NULL: this entry is free */
    _Atomic uint64_t address, length;
    uint64_t offset;
    uint8_t access[MAX_DEVICES];
    struct access_right of_host; /* its flags are 0 if the CPU has none */
    bool is_absent;              /* while the driver has nothing there */
};

struct mapping *mappings_begin(void);
struct mapping *mappings_end(void);
#define EACH_MAPPING(m) for (struct mapping *m = mappings_begin(); m < mappings_end(); m++)

/* Both need the region's claim. NULL: there are too many. */
struct mapping *mapping_add(struct region *region, uint64_t address, size_t length, size_t offset);
void mapping_remove(struct mapping *mapping);

/* Claims its region and returns that, if the mapping overlaps the range. */
struct region *mapping_claim(struct mapping *mapping, uint64_t address, size_t length);

/* Grants add up, as the driver's do. */
void mapping_grant(struct mapping *mapping, const struct access_right *rights, size_t count);

/* Unmaps the region everywhere and releases its handle, but keeps the mappings in our books. After
 * a failure it can be called again. */
int mappings_give_up(struct region *region);

/* Maps its new handle at the same addresses, with the same access. */
int mappings_renew(const struct region *region);

void mappings_forget(void); /* in a forked child */
