#include "direct/dead.h"

#include <limits.h>
#include <linux/futex.h>

#include "base/text.h"
#include "direct/work.h"

/* A mark counts only within the epoch that it was made in, so that taking all back is one step. */
static _Atomic uint64_t epoch = 1;

static struct {
    atomic_uint asked, taken, answered; /* the numbers of requests */
    atomic_bool heard;
    char why_not[256];
} requests;

static uint32_t length_of(struct stretch stretch) { return stretch.end - stretch.first; }

/* A region has room for one stretch. Of two that do not touch, the shorter stays alive. */
static struct stretch joined(struct stretch a, struct stretch b) {
    if (a.first > b.end || b.first > a.end) return length_of(a) > length_of(b) ? a : b;
    return (struct stretch){(uint32_t)smaller(a.first, b.first), (uint32_t)larger(a.end, b.end)};
}

/* Returns the bytes that it has marked. */
static uint64_t mark(struct region *region, uint64_t from, uint64_t to, uint64_t now) {
    from = round_up(larger(from, region->address) - region->address, CHUNK_BYTES);
    to = smaller(larger(to, region->address) - region->address, region->length);
    struct stretch dead = {(uint32_t)(from / CHUNK_BYTES), (uint32_t)(to / CHUNK_BYTES)};
    if (from >= to || dead.first >= dead.end) return 0;
    region->dead = region->dead_in_epoch == now ? joined(region->dead, dead) : dead;
    region->dead_in_epoch = now;
    bool taken = region->dead.first <= dead.first && dead.end <= region->dead.end;
    return taken && !region->fixed ? length_of(dead) * CHUNK_BYTES : 0;
}

EXPORT uint64_t ckptscope_dead(uint64_t address, uint64_t length) {
    uint64_t now = epoch, marked = 0;
    if (length > UINT64_MAX - address) return 0;
    regions_claim_range(address, length, &marked);
    EACH_REGION(region) {
        if (region->claim != &marked) continue;
        marked += mark(region, address, address + length, now);
        region_leave(region);
    }
    return marked;
}

EXPORT void ckptscope_alive(void) { epoch++; }

EXPORT void ckptscope_await_drop(void) {
    unsigned asked;
    requests.heard = true;
    while ((asked = requests.asked) == requests.taken)
        sys(SYS_futex, &requests.asked, FUTEX_WAIT_PRIVATE, asked);
    requests.taken = asked;
}

EXPORT void ckptscope_answer_drop(const char *why_not) {
    struct text text = TEXT(requests.why_not);
    *requests.why_not = 0;
    if (why_not) put(&text, why_not);
    requests.answered = requests.taken;
    sys(SYS_futex, &requests.answered, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void dead_note(bool or_ever) {
    uint64_t now = epoch;
    EACH_REGION(region) {
        if (!is_held(region) || !is_ready(region)) continue;
        bool counts = or_ever || region->dead_in_epoch == now;
        region->dropped = counts ? region->dead : (struct stretch){0};
    }
}

uint64_t dead_on_gpu(void) {
    uint64_t chunks = 0;
    EACH_REGION(region) {
        if (!region->address || region->fixed || !is_ready(region)) continue;
        chunks += length_of(is_held(region) ? region->dropped : region->dead);
    }
    return chunks * CHUNK_BYTES;
}

/* An answer that comes too late does no harm: only the marks decide what is dropped. */
const char *dead_ask(uint64_t patience_ns) {
    if (!requests.heard)
        return *requests.why_not ? requests.why_not : "it takes no requests to drop a cache";
    unsigned asked = ++requests.asked, answered;
    uint64_t began = now_ns();
    sys(SYS_futex, &requests.asked, FUTEX_WAKE_PRIVATE, INT_MAX);
    while ((answered = requests.answered) != asked) {
        if (now_ns() - began >= patience_ns) return "it did not answer in time";
        sys(SYS_futex, &requests.answered, FUTEX_WAIT_PRIVATE, answered,
            &(struct timespec){.tv_nsec = 10 * MILLISECOND});
    }
    return *requests.why_not ? requests.why_not : NULL;
}

bool dead_is_heard(void) { return requests.heard || *requests.why_not; }

/* A standing refusal holds for the child too. */
void dead_forget(void) {
    if (requests.heard) memset(&requests, 0, sizeof requests);
}
