#include "staging/backings.h"

#include "staging/sparse.h"
#include "staging/spill.h"

static const struct backing *const backings[] = {&sparse_backing, &spill_backing};

size_t backings_before_access(struct access access) {
    for (size_t i = 0; i < COUNT(backings); i++)
        if (backings[i]->before_access) access.length = backings[i]->before_access(&access);
    return access.length;
}

void backings_end_copying(void) {
    for (size_t i = 0; i < COUNT(backings); i++)
        if (backings[i]->end_copying) backings[i]->end_copying();
}

void backings_settle(const struct resources *resources) {
    for (size_t i = 0; i < COUNT(backings); i++)
        if (backings[i]->settle) backings[i]->settle(resources);
}

void backings_forget(void) {
    for (size_t i = 0; i < COUNT(backings); i++)
        if (backings[i]->forget) backings[i]->forget();
}
