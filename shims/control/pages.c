#include "control/pages.h"

/* A client that dies leaves its reply behind, until as many later ones have needed a place. */
enum { MAX_WAITING = 64 };

static struct waiting {
    int client;
    struct text reply; /* its start is NULL in a free place */
    size_t sent;
} waiting[MAX_WAITING];
static unsigned next_to_go;

static char first_room[4096]; /* most replies fit, and so cannot fail for want of memory */

static void release(struct text *reply) {
    struct text old = *reply;
    reply->start = NULL;
    if (old.start != first_room) unmap(old.start, old.room);
}

static bool grow(struct text *reply) {
    struct text old = *reply;
    char *larger = map_zeros(2 * old.room);
    if (!larger) {
        reply->grow = NULL; /* this marks it as cut */
        return false;
    }
    reply->start = memcpy(larger, old.start, old.length);
    reply->room *= 2;
    release(&old);
    return true;
}

struct text pages_new_reply(void) { return (struct text){first_room, 0, sizeof first_room, grow}; }

static struct waiting *waiting_for(int client) {
    for (struct waiting *w = waiting; w < waiting + MAX_WAITING; w++)
        if (w->reply.start && w->client == client) return w;
    return NULL;
}

static size_t room_in(const struct text *page) {
    return page->room - 1 - page->length - sizeof(struct page_header);
}

static void put_page(struct text *page, struct waiting *from) {
    struct page_header header = {from->reply.length, from->sent};
    size_t count = smaller(from->reply.length - from->sent, room_in(page));
    put_bytes(page, (const char *)&header, sizeof header);
    put_bytes(page, from->reply.start + from->sent, count);
    if ((from->sent += count) == from->reply.length) release(&from->reply);
}

static void put_nothing(struct text *page) {
    put_bytes(page, (const char *)&(struct page_header){0}, sizeof(struct page_header));
}

static struct waiting *free_place(void) {
    for (struct waiting *w = waiting; w < waiting + MAX_WAITING; w++)
        if (!w->reply.start) return w;
    struct waiting *evicted = &waiting[next_to_go++ % MAX_WAITING];
    release(&evicted->reply);
    return evicted;
}

void pages_put_first(struct text *page, int client, struct text reply) {
    struct waiting *earlier = waiting_for(client), now = {client, reply, 0};
    if (earlier) release(&earlier->reply);
    bool waits = reply.length > room_in(page);
    if (!reply.grow || (waits && reply.start == first_room && !grow(&now.reply))) {
        release(&now.reply);
        return put_nothing(page);
    }
    put_page(page, &now);
    if (waits) *free_place() = now;
}

void pages_put_next(struct text *page, int client) {
    struct waiting *found = waiting_for(client);
    if (found) put_page(page, found);
    else put_nothing(page);
}

void pages_forget(void) {
    for (struct waiting *w = waiting; w < waiting + MAX_WAITING; w++) release(&w->reply);
}
