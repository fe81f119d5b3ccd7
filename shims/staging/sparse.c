#include "staging/sparse.h"

#include "base/machine.h"
#include "base/pass.h"

static struct {
    struct range buffer;
    size_t window;
    /* Offsets: nothing is faulted in past `faulted`, and all before `trimmed` has been trimmed. */
    size_t faulted, trimmed;
    size_t rewritten; /* the lowest that was written after it was trimmed */
    bool being_read;
} sparse;

void sparse_begin(struct range fresh) {
    sparse.buffer = fresh;
    sparse.window = round_up(smaller(larger(fresh.length / 64, 16 * MIB), 512 * MIB), HUGE_PAGE);
    sparse.faulted = sparse.trimmed = 0;
    sparse.rewritten = SIZE_MAX;
}

static void pass_between(enum pass_job job, size_t from, size_t to,
                         const struct resources *resources) {
    if (from < to) pass_now(job, sparse.buffer.base + from, to - from, resources->threads);
}

static void before_write(const char *address, size_t length, const struct resources *resources) {
    size_t offset = (uintptr_t)address - (uintptr_t)sparse.buffer.base;
    if (offset >= sparse.buffer.length) return;
    size_t start = offset / HUGE_PAGE * HUGE_PAGE;
    if (start < sparse.trimmed) sparse.rewritten = smaller(sparse.rewritten, start);
    if (smaller(offset + length, sparse.buffer.length) <= sparse.faulted) return;
    pass_between(PASS_TRIM, sparse.trimmed, smaller(start, sparse.faulted), resources);
    sparse.trimmed = larger(sparse.trimmed, start);
    size_t end =
        smaller(round_up(offset + length, HUGE_PAGE) + sparse.window, sparse.buffer.length);
    pass_between(PASS_FAULT, larger(start, sparse.faulted), end, resources);
    sparse.faulted = end;
}

static void after_writes(const struct resources *resources) {
    if (!sparse.faulted) return;
    pass_between(PASS_TRIM, smaller(sparse.trimmed, sparse.rewritten), sparse.faulted, resources);
    /* Or khugepaged would fill the holes again while the process waits. */
    sys(SYS_madvise, sparse.buffer.base, sparse.buffer.length, MADV_NOHUGEPAGE);
    sparse.faulted = 0;
}

static void before_reads(const struct resources *resources) {
    if (!sparse.buffer.length || sparse.being_read) return;
    sparse.being_read = true;
    share_huge_zeros(sparse.buffer.base, sparse.buffer.length);
    pass_between(PASS_READ, 0, sparse.buffer.length, resources);
}

static size_t before_access(const struct access *access) {
    if (access->writing) before_write(access->address, access->length, access->resources);
    else before_reads(access->resources);
    return access->length;
}

static void end_copying(void) { sparse.being_read = false; }
static void forget(void) { sparse_begin((struct range){0}); }

const struct backing sparse_backing = {before_access, end_copying, after_writes, forget};
