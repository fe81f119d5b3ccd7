#include "record/spans.h"

#include <errno.h>
#include <sys/ioctl.h>

#include "base/layout.h"
#include "base/settings.h"
#include "base/sys.h"
#include "base/text.h"
#include "record/stacks.h"

enum { ESCAPE_MAGIC = 'F', ESCAPE_CONTROL = 0x2a, ESCAPE_ALLOC = 0x2b, ESCAPE_XFER = 211 };
enum { NVOS54_SIZE = 32, NVOS21_SIZE = 32, NVOS64_SIZE = 48, XFER_SIZE = 16 };
enum { MARGIN = 256, PAGE = 4096, MAX_SPAN = 1 << 20 }; /* the largest known struct is 678 KiB */

/* Set when a recording starts, and only read afterwards. */
static struct {
    struct size_entry sizes[2048]; /* the lengths that calls do not state, sorted */
    size_t size_count;
    bool probe_works; /* a sandbox's kernel may not tell a bad address as Linux does */
} lookup;

/* The kernel reads the signal set before it refuses the invalid first argument, which makes this
 * the cheapest call that tells a good address from a bad one. */
static long probe(uintptr_t address) { return sys(SYS_rt_sigprocmask, -1, address, NULL, 8); }

static bool probe_all(uintptr_t first, uintptr_t end) {
    for (uintptr_t page = first & -PAGE; page < end; page += PAGE)
        if (probe(page) != -EINVAL) return false;
    return true;
}

/* Most of libcuda's structs are on the stack, above our frame, and that stays mapped while we run.
 * Each page of it is probed once, to be sure that this is the thread's stack and no coroutine's. */
static bool on_our_stack(uintptr_t first, uintptr_t end) {
    static THREAD_LOCAL uintptr_t low, high;
    uintptr_t frame = (uintptr_t)__builtin_frame_address(0);
    if (first < frame) return false;
    if (!high || frame < low) {
        uintptr_t top = stacks_top(frame);
        if (end > top || !probe_all(frame, high ? low : top)) return false;
        low = frame & -PAGE;
        atomic_signal_fence(memory_order_release);
        high = top;
    }
    return end <= high;
}

bool readable(const char *start, uint32_t length) {
    uintptr_t first = (uintptr_t)start, end = first + length;
    return lookup.probe_works && end >= first &&
           (on_our_stack(first, end) || probe_all(first, end));
}

void spans_load_sizes(const char *folder) {
    char buffer[PATH_ROOM + 16];
    struct text path = TEXT(buffer);
    put(&path, folder);
    put(&path, "/" SIZES_FILE);
    lookup.size_count =
        read_file(buffer, (char *)lookup.sizes, sizeof lookup.sizes) / sizeof *lookup.sizes;
    lookup.probe_works = probe(8) == -EFAULT;
}

static bool matches(const struct size_entry *entry, uint32_t kind, uint32_t key) {
    return entry < lookup.sizes + lookup.size_count && entry->kind == kind && entry->key == key;
}

static const struct size_entry *first_entry(uint32_t kind, uint32_t key) {
    size_t low = 0, high = lookup.size_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        const struct size_entry *entry = &lookup.sizes[middle];
        if (entry->kind < kind || (entry->kind == kind && entry->key < key)) low = middle + 1;
        else high = middle;
    }
    return &lookup.sizes[low];
}

static uint64_t field(const char *base, size_t offset, size_t size) {
    uint64_t value = 0;
    memcpy(&value, base + offset, size);
    return value;
}

static const char *pointer(const char *base, size_t offset) {
    return (const char *)field(base, offset, 8);
}

static bool beside_the_last(const struct spans *spans, const char *start, uint64_t length) {
    if (!spans->count) return false;
    uintptr_t page = (uintptr_t)spans->at[spans->count - 1].start & -PAGE;
    return ((uintptr_t)start & -PAGE) == page && (uintptr_t)start - page + length <= PAGE;
}

static bool add(struct spans *spans, uint32_t tag, const char *start, uint64_t length) {
    if (!start || !length) return false;
    if (length > MAX_SPAN || spans->count == MAX_SPANS ||
        !(beside_the_last(spans, start, length) || readable(start, (uint32_t)length))) {
        spans->flags |= FLAG_UNREADABLE;
        return false;
    }
    spans->at[spans->count++] = (struct span){start, (uint32_t)length, tag, false};
    return true;
}

/* The struct may have grown since the table was made, so a margin is read too. It stops at the
 * end of the page: the next one may be somebody else's, and be unmapped at any moment. */
static void add_assumed(struct spans *spans, uint32_t tag, const char *start, uint32_t kind,
                        uint32_t key, unsigned flag) {
    const struct size_entry *entry = first_entry(kind, key);
    size_t known = matches(entry, kind, key) ? larger(entry->size, 1) : 1;
    size_t page_left = -((uintptr_t)start + known) % PAGE;
    if (!add(spans, tag, start, known + smaller(page_left, known > 1 ? MARGIN : MARGIN - 1)))
        return;
    spans->at[spans->count - 1].assumed = true;
    spans->flags |= flag;
}

static void add_control(struct spans *spans, const char *arg) {
    const char *params = pointer(arg, 16);
    uint32_t control = (uint32_t)field(arg, 8, 4);
    uint64_t size = field(arg, 24, 4);
    if (!add(spans, TAG_PARAMS_IN, params, size)) return;
    for (const struct size_entry *entry = first_entry(SIZE_OF_POINTED, control);
         matches(entry, SIZE_OF_POINTED, control); entry++) {
        if (entry->size != size || entry->count_size > 8 || entry->pointer_offset + 8ull > size ||
            (uint64_t)entry->count_offset + entry->count_size > size)
            continue;
        uint64_t count =
            entry->count_size ? field(params, entry->count_offset, entry->count_size) : 1;
        unsigned before = spans->count;
        add(spans, TAG_POINTED_IN | entry->pointer_offset << 8,
            pointer(params, entry->pointer_offset),
            smaller(count, MAX_SPAN + 1) * entry->element_size);
        if (spans->count > before) spans->at[before].assumed = true;
    }
}

static void add_allocation(struct spans *spans, const char *arg, size_t size_offset) {
    uint64_t size = field(arg, size_offset, 4);
    if (size) add(spans, TAG_PARAMS_IN, pointer(arg, 16), size);
    else
        add_assumed(spans, TAG_PARAMS_IN, pointer(arg, 16), SIZE_OF_CLASS,
                    (uint32_t)field(arg, 12, 4), FLAG_ASSUMED_PARAMS);
}

void spans_find(struct spans *spans, enum file_kind file, uint32_t request, const char *arg) {
    uint32_t size = _IOC_SIZE(request), escape = _IOC_NR(request);
    spans->count = spans->flags = 0;
    if (file == FILE_UVM) {
        add_assumed(spans, TAG_ARG_IN, arg, SIZE_OF_UVM, request, FLAG_ASSUMED_ARG);
        return;
    }
    if (size && !arg) spans->flags |= FLAG_UNREADABLE;
    if (!add(spans, TAG_ARG_IN, arg, size) || file != FILE_RM || _IOC_TYPE(request) != ESCAPE_MAGIC)
        return;
    if (escape == ESCAPE_CONTROL && size == NVOS54_SIZE) add_control(spans, arg);
    else if (escape == ESCAPE_ALLOC && size == NVOS21_SIZE) add_allocation(spans, arg, 24);
    else if (escape == ESCAPE_ALLOC && size == NVOS64_SIZE) add_allocation(spans, arg, 32);
    else if (escape == ESCAPE_XFER && size == XFER_SIZE)
        add(spans, TAG_PARAMS_IN, pointer(arg, 8), field(arg, 4, 4));
}
