/* The life of the staging buffer. Only the service thread calls this, unless noted.
 *
 * What we give the driver is a plain mapping of the length it asked for, all zeros, so it stays
 * correct whatever the driver does with it, with or without our hooks. */
#pragma once
#include "base/path.h"
#include "control/order.h"

struct mapped {
    char *base;
    bool reused;
    const char *why_not;       /* if base is NULL: why the driver must map its own */
    const char *why_not_spill; /* if all of it is in memory although it should not be */
};

/* The buffer that the driver holds, whoever mapped it. Its base is NULL if there is none. */
struct range staging_live(void);
size_t staging_kept(void);

/* A buffer that is ready for the copies, and now live. */
struct mapped staging_map(size_t length, const struct resources *resources);

/* The driver mapped this one itself. */
void staging_adopt(char *base, size_t length);

/* The caller is about to replace this many of the live buffer's first bytes, and will see to what
 * they read as. The rest stays in memory. */
void staging_surrender(size_t length);

/* Takes over the unmapping of the live buffer. False: the driver must do it. */
bool staging_retire(const struct resources *resources);

/* Just before the reply: unmap or clear what was retired, in the background if that is allowed. */
void staging_end_phase(const struct resources *resources);

/* Starts faulting in a buffer for the next checkpoint. */
struct answer staging_prepare(size_t length, const struct resources *resources);

void staging_drop_kept(const struct resources *resources);

/* Any thread: libcuda is unmapping this range by itself. */
void staging_note_unmap(const char *base, size_t length);

void staging_forget(void); /* in a forked child */
