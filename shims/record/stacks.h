/* What it takes to find, later, the places in libcuda that led to a call. Nothing is unwound here:
 * that would mean trusting libcuda's tables, or libgcc's locks, inside the target. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "base/layout.h"

/* The registers of whoever called the function that this stands in. */
#define CALLER                                                                                 \
    ((struct caller){(uintptr_t)__builtin_return_address(0), (uintptr_t)__builtin_dwarf_cfa(), \
                     *(uintptr_t *)__builtin_frame_address(0)})

enum { MAX_STACK_WORDS = 1024 };

struct stack {
    struct caller caller;
    struct stack_word words[MAX_STACK_WORDS];
};

void stacks_set_code(uintptr_t start, uintptr_t end); /* where libcuda lies */

/* Where the thread's own stack ends, or 0 if that is not a little above `sp`. */
uintptr_t stacks_top(uintptr_t sp);

/* Keeps only the words that an unwinder may need: those that point into libcuda or up the stack.
 * Returns how many bytes of `stack` are in use. */
size_t stacks_take(struct stack *stack, struct caller caller);
