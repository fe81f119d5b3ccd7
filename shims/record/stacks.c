#include "record/stacks.h"

#include <sys/uio.h>

#include "base/sys.h"

enum { CHUNK = 4096, MAX_DEPTH = 256 << 10 };

/* Where libcuda lies. A word that points there may be a return address. */
static struct { uintptr_t start, end; } code;

void stacks_set_code(uintptr_t start, uintptr_t end) { code.start = start, code.end = end; }

/* A thread's own variables lie just above its stack, and AT_RANDOM's bytes above the first one. */
uintptr_t stacks_top(uintptr_t sp) {
    static THREAD_LOCAL char above;
    uintptr_t marks[] = {(uintptr_t)&above, getauxval(AT_RANDOM)};
    for (size_t i = 0; i < COUNT(marks); i++)
        if (marks[i] > sp && marks[i] - sp < MAX_DEPTH) return marks[i] & -sizeof(uint64_t);
    return 0;
}

size_t stacks_take(struct stack *stack, struct caller caller) {
    uint64_t chunk[CHUNK / sizeof(uint64_t)];
    uintptr_t at = caller.sp, top = stacks_top(at);
    if (!top) top = at + MAX_DEPTH;
    long thread = sys(SYS_gettid);
    size_t count = 0;
    stack->caller = caller;
    while (at < top && count < MAX_STACK_WORDS) {
        /* The kernel does the reading: a coroutine's stack may end anywhere. */
        size_t length = smaller(CHUNK - at % CHUNK, top - at);
        struct iovec to = {chunk, length}, from = {(void *)at, length};
        if (sys(SYS_process_vm_readv, thread, &to, 1, &from, 1, 0) != (long)length) break;
        for (size_t i = 0; i < length / sizeof *chunk && count < MAX_STACK_WORDS; i++) {
            uint64_t value = chunk[i], address = at + i * sizeof *chunk;
            bool is_code = value >= code.start && value < code.end;
            if (is_code || (value > address && value < top && value % 16 == 0))
                stack->words[count++] = (struct stack_word){address, value};
        }
        at += length;
    }
    return sizeof caller + count * sizeof *stack->words;
}
