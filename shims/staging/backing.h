/* A place, other than plain memory, in which part of the staging buffer is kept.
 *
 * The buffer always reads as the driver wrote it. A backing only arranges its pages around the
 * copies, and does nothing until staging/buffer.c has given it a part. */
#pragma once
#include "base/path.h"

/* One of the driver's copies, seen from the buffer's side. */
struct access {
    const char *address;
    size_t length;
    bool writing;
    const struct resources *resources;
};

/* Every function may be NULL. */
struct backing {
    /* Returns how many of the bytes may be touched now. */
    size_t (*before_access)(const struct access *access);
    /* No more copies will come in this phase, so its threads must end. */
    void (*end_copying)(void);
    /* The phase is over, and the buffer holds an image. */
    void (*settle)(const struct resources *resources);
    /* The buffer is going away, or this is a forked child. */
    void (*forget)(void);
};
