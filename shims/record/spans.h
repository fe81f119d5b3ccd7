/* Which bytes belong to an ioctl: its argument, and what that points to. */
#pragma once
#include <stdbool.h>

#include "record/descriptions.h"

enum { MAX_SPANS = 8 };

struct spans {
    unsigned count, flags;
    struct span {
        const char *start;
        uint32_t length, tag; /* the tag for before the call; the next one is for after it */
        bool assumed;
    } at[MAX_SPANS];
};

/* Loads the lengths that calls do not state from the recording's folder. */
void spans_load_sizes(const char *folder);

/* Every span that it finds can be read. */
void spans_find(struct spans *spans, enum file_kind file, uint32_t request, const char *arg);

bool readable(const char *start, uint32_t length);
