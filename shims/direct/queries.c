/* Questions about an address that pass the driver's lock. Asked of memory that is away, they would
 * say that it is not the GPU's, so they wait for it. Otherwise they cost two loads. */
#include "direct/hooks.h"

/* Odd from before the first unmap until all is back. */
static atomic_uint epoch;

void queries_must_wait(bool must) { epoch += epoch % 2 != must; }

#define ASK(address, question)                           \
    unsigned began = epoch;                              \
    int result = began % 2 ? 0 : question;               \
    if (began % 2 == 0 && epoch == began) return result; \
    struct region *region = region_at(address);          \
    result = question;                                   \
    if (region) region_leave(region);                    \
    return result

int hook_cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
    ASK(address, cuda.cuPointerGetAttribute(value, attribute, address));
}

int hook_cuPointerGetAttributes(unsigned count, const int *attributes, void **values,
                                uint64_t address) {
    ASK(address, cuda.cuPointerGetAttributes(count, attributes, values, address));
}

int hook_cuMemGetAccess(uint64_t *flags, const struct location *location, uint64_t address) {
    ASK(address, cuda.cuMemGetAccess(flags, location, address));
}
