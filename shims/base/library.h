/* libcuda as the loader has it: lists what it exports and redirects what it imports, and leaves the
 * rest of the program alone. */
#pragma once
#include <link.h>
#include <stdbool.h>
#include <stddef.h>

struct library {
    ElfW(Addr) base;
    const ElfW(Phdr) *headers;
    size_t count;
};

/* Whether `address` lies in libcuda. If code there is running, the loader is done with it.
 * With NULL: whether libcuda is loaded at all. */
bool libcuda_at(const void *address, struct library *library);

/* Points every import of `name` at `replacement`. False if there is none that can be written. */
bool redirect(const struct library *library, const char *name, void *replacement);

bool is_writable(const struct library *library, const void *address);

struct function {
    const char *name;
    const unsigned char *code;
    size_t length;
};

/* Finds the next function that the library exports. `cursor` starts at 0. */
bool next_export(const struct library *library, size_t *cursor, struct function *function);
