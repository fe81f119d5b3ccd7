/* Each function that libcuda exports is a stub, which is also what the runtime gets from
 * cuGetProcAddress. It compares a variable with a constant to see whether the driver has shut down,
 * pushes the arguments that travel on the stack, and calls through a slot of a writable table. */
#pragma once
#include "base/library.h"

enum { MAX_STACK_WORDS = 32 };

struct stub {
    void **slot;          /* NULL for any other code */
    unsigned stack_words; /* it passes no more than these */
};

struct stub stub_of(const struct library *library, const struct function *function);
