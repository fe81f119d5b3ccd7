/* Lets Python play several clients of control/pages.c. */
#include "control/pages.h"

size_t first_page(char *to, int client, const char *bytes, size_t count) {
    struct text page = {to, 0, 4096, NULL}, reply = pages_new_reply();
    put_bytes(&reply, bytes, count);
    pages_put_first(&page, client, reply);
    return page.length;
}

size_t next_page(char *to, int client) {
    struct text page = {to, 0, 4096, NULL};
    pages_put_next(&page, client);
    return page.length;
}
