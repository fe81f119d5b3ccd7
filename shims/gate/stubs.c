#include "gate/stubs.h"

#include <string.h>

#include "base/sys.h"

struct stub stub_of(const struct library *library, const struct function *function) {
#if defined(__x86_64__)
    enum { COMPARE_LENGTH = 10, CALL_LENGTH = 6, SHORTEST_PUSH = 3 };
    enum { WINDOW = MAX_STACK_WORDS * SHORTEST_PUSH };
    static const uint8_t compare[] = {0x81, 0x3d}, constant[] = {0x00, 0xba, 0x1c, 0x32};
    static const uint8_t call[] = {0xff, 0x15};
    const uint8_t *start = function->code, *end = start + smaller(function->length, WINDOW);
    const uint8_t *pushes = memmem(start, (size_t)(end - start), compare, sizeof compare);
    if (!pushes || end - pushes < COMPARE_LENGTH + CALL_LENGTH) return (struct stub){0};
    pushes += COMPARE_LENGTH;
    const uint8_t *at = memmem(pushes, (size_t)(end - pushes), call, sizeof call);
    if (!at || end - at < CALL_LENGTH || memcmp(pushes - sizeof constant, constant, sizeof constant))
        return (struct stub){0};
    int32_t distance;
    memcpy(&distance, at + sizeof call, sizeof distance);
    void **slot = (void **)((uintptr_t)at + CALL_LENGTH + (uintptr_t)(intptr_t)distance);
    if ((uintptr_t)slot % sizeof *slot || !is_writable(library, slot) || !*slot)
        return (struct stub){0};
    return (struct stub){slot, (unsigned)(at - pushes) / SHORTEST_PUSH};
#else
    (void)library, (void)function;
    return (struct stub){0};
#endif
}
