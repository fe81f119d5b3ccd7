#include "base/settings.h"

#include <stdlib.h>

#include "base/sys.h"
#include "base/text.h"

#define BLANKS " \t\n"

struct settings settings = {.fast = true, .pack = true, .guard = true};

static bool parse_switch(void *into, const char *value) {
    *(bool *)into = !strcmp(value, "1");
    return *(bool *)into || !strcmp(value, "0");
}

static bool parse_string(void *into, const char *value) {
    bool fits = strlen(value) < PATH_ROOM;
    strcpy(into, fits ? value : "");
    return fits;
}

static bool parse_number(void *into, const char *value) {
    const char *end = scan_number(value, into);
    return end && !*end;
}

/* The bytes in a unit, in either case and with blanks around it, or 0 if it is none. */
static uint64_t scale_of(const char *text) {
    static const char prefixes[] = "kmgt";
    char unit[4] = {0};
    text += strspn(text, BLANKS);
    size_t length = strcspn(text, BLANKS);
    if (length >= sizeof unit || text[length + strspn(text + length, BLANKS)]) return 0;
    for (size_t i = 0; i < length; i++)
        unit[i] = text[i] >= 'A' && text[i] <= 'Z' ? text[i] - 'A' + 'a' : text[i];
    if (!*unit || !strcmp(unit, "b")) return 1;
    const char *prefix = strchr(prefixes, *unit), *ending = unit + 1;
    bool decimal = !strcmp(ending, "b");
    if (!prefix || !(decimal || !*ending || !strcmp(ending, "i") || !strcmp(ending, "ib")))
        return 0;
    uint64_t scale = 1;
    for (const char *at = prefixes; at <= prefix; at++) scale *= decimal ? 1000 : 1024;
    return scale;
}

bool parse_size(const char *text, uint64_t *bytes) {
    const unsigned __int128 roomy = (unsigned __int128)1 << 80; /* a unit still fits on top */
    unsigned __int128 value = 0;
    int digits = 0, decimals = 0;
    text += strspn(text, BLANKS);
    for (bool point = false; (*text >= '0' && *text <= '9') || (*text == '.' && !point); text++) {
        point |= *text == '.';
        if (*text == '.') continue;
        if ((value = value * 10 + (unsigned)(*text - '0')) >= roomy) return false;
        digits++;
        decimals += point;
    }
    uint64_t scale = scale_of(text);
    for (value *= scale; decimals; decimals--) value /= 10;
    if (!digits || !scale || value > INT64_MAX) return false;
    *bytes = (uint64_t)value;
    return true;
}

static bool parse_copy(void *into, const char *value) {
    static const char *const names[] = {"", "avx512", "avx2", "portable", "driver"};
    for (size_t i = 0; i < COUNT(names); i++)
        if (!strcmp(value, names[i])) return parse_string(into, value);
    return false;
}

static bool parse_max_ram(void *into, const char *value) {
    return parse_size(value, into) && (!settings.max_ram || settings.max_ram >= MIN_MAX_RAM);
}

static struct setting {
    const char *name;
    bool (*parse)(void *into, const char *value);
    void *into;
    bool invalid;
} known[] = {
    {"CKPTSCOPE_FAST", parse_switch, &settings.fast, false},
    {"CKPTSCOPE_KEEP", parse_switch, &settings.keep, false},
    {"CKPTSCOPE_SKIP_ZEROS", parse_switch, &settings.skip_zeros, false},
    {"CKPTSCOPE_DIRECT", parse_switch, &settings.direct, false},
    {"CKPTSCOPE_PACK", parse_switch, &settings.pack, false},
    {"CKPTSCOPE_GUARD", parse_switch, &settings.guard, false},
    {"CKPTSCOPE_STACKS", parse_switch, &settings.stacks, false},
    {"CKPTSCOPE_THREADS", parse_number, &settings.threads, false},
    {"CKPTSCOPE_MAX_RAM", parse_max_ram, &settings.max_ram, false},
    {"CKPTSCOPE_COPY", parse_copy, settings.copy, false},
    {"CKPTSCOPE_RECORD", parse_string, settings.record, false},
    {"CKPTSCOPE_STORE", parse_string, settings.store, false},
    {"CKPTSCOPE_SPILL", parse_string, settings.spill, false},
};

void settings_from_environment(void) {
    for (struct setting *s = known; s < known + COUNT(known); s++) {
        const char *value = secure_getenv(s->name);
        if (value && *value) s->invalid = !s->parse(s->into, value);
    }
}

const char *settings_name(size_t index) { return index < COUNT(known) ? known[index].name : NULL; }

bool settings_apply(const char *assignment) {
    for (struct setting *s = known; s < known + COUNT(known); s++) {
        const char *value = value_of(assignment, s->name);
        if (value) return !(s->invalid = !s->parse(s->into, value));
    }
    return false;
}

const char *settings_invalid(void) {
    for (struct setting *s = known; s < known + COUNT(known); s++)
        if (s->invalid) return s->name;
    return NULL;
}
