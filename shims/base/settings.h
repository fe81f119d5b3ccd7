/* What the user asked for, from CKPTSCOPE_* variables at first and from control messages later. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { PATH_ROOM = 800, MIN_MAX_RAM = 64 << 20 };

extern struct settings {
    bool fast, keep, skip_zeros, stacks, direct, pack, guard;
    uint64_t threads;       /* 0: as many as we may use */
    uint64_t max_ram;       /* what does not fit goes to a file in `spill`; 0: no limit */
    char copy[PATH_ROOM];   /* a copy routine's name; empty: the best that the CPU has */
    char record[PATH_ROOM]; /* the folder to record into; empty: none */
    char spill[PATH_ROOM];
    char store[PATH_ROOM]; /* the folder that keeps images; empty: they stay in memory */
} settings;

void settings_from_environment(void);

/* Reads `8GiB`, `8Gi`, `512 M` or `1.5GB` as src/ckptscope/text.py does, but allows 0. */
bool parse_size(const char *text, uint64_t *bytes);

/* NULL past the last. */
const char *settings_name(size_t index);

/* "NAME=value". Returns whether it is a setting, and its value made sense. */
bool settings_apply(const char *assignment);

/* The name of a setting whose value made no sense, or NULL. */
const char *settings_invalid(void);
