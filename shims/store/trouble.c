#include "store/trouble.h"

static struct {
    atomic_bool noted;
    char text[200];
    uint64_t error;
} first;

bool trouble(const char *what, const char *name, long error) {
    if (atomic_exchange(&first.noted, true)) return false;
    struct text text = TEXT(first.text);
    put(&text, what);
    put(&text, *name ? " " : "");
    put(&text, name);
    first.error = error < 0 ? (uint64_t)-error : 0;
    return false;
}

bool in_trouble(void) { return first.noted; }
const char *trouble_text(void) { return first.noted ? first.text : NULL; }
int trouble_errno(void) { return first.noted ? (int)first.error : 0; }
void trouble_clear(void) { first.noted = false; }

void trouble_put_status(struct text *out) {
    if (!first.noted) return;
    put_field(out, "store.", "why_not", first.text);
    put_number_field(out, "store.", "errno", first.error);
}
