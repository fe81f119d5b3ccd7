/* Filling in a row of the segment. */
#pragma once
#include <string.h>

#include "base/sys.h"
#include "record/segment.h"

static inline size_t part_room(size_t length) {
    return sizeof(struct part) + ((length + 7) & ~(size_t)7);
}

/* Returns where the next part goes. */
static inline char *put_part(char *at, uint32_t tag, const void *bytes, size_t length) {
    struct part *part = (struct part *)at;
    part->length = (uint32_t)length;
    memcpy(part + 1, bytes, length);
    atomic_signal_fence(memory_order_release); /* a kill must not leave a tag on half the bytes */
    part->tag = tag;
    return at + part_room(length);
}

static inline char *parts_of(struct row *row) { return (char *)(row + 1); }

static inline void commit(struct row *row, int kind, unsigned flags) {
    atomic_store_explicit(&row->flags, (uint16_t)flags, memory_order_release);
    atomic_store_explicit(&row->kind, (uint16_t)kind, memory_order_release);
}
