/* Copy routines that keep the driver's bounce buffers out of the cores' own caches. Lines left
 * there slow the DMA that follows, which caps a parallel copy at about 18 GiB/s. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

/* Copies whole cache lines to an aligned address. */
typedef void copy_lines(char *to, const char *from, size_t length);

struct copier {
    const char *name;
    copy_lines *stream; /* past the caches */
    copy_lines *store;  /* through them; NULL unless `evict` keeps lines in the shared cache */
    void (*evict)(const char *start, size_t length); /* may be NULL */
};

/* The routine of that name if this CPU has it, and otherwise the best one that it has. */
struct copier copier_choose(const char *name);

/* What `copier_choose` does to it on a CPU with cldemote. */
struct copier copier_with_demotion(struct copier copier);

/* Any size and alignment; the ranges must not overlap. */
void copier_copy(const struct copier *copier, char *to, const char *from, size_t length,
                 bool to_staging);

/* Whole pages only. */
void copier_zero(const struct copier *copier, char *to, size_t length);

bool pages_are_zero(const char *start, size_t length);

/* A thread calls this before it tells another that its bytes are written. */
void copier_drain(void);
