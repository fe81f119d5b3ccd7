#include "base/settings.h"

#include <stdlib.h>

#include "base/sys.h"
#include "base/text.h"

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

static bool parse_copy(void *into, const char *value) {
    static const char *const names[] = {"", "avx512", "avx2", "portable", "driver"};
    for (size_t i = 0; i < COUNT(names); i++)
        if (!strcmp(value, names[i])) return parse_string(into, value);
    return false;
}

static bool parse_max_ram(void *into, const char *value) {
    return parse_number(into, value) && (!settings.max_ram || settings.max_ram >= MIN_MAX_RAM);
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

void settings_apply(const char *assignment) {
    for (struct setting *s = known; s < known + COUNT(known); s++) {
        const char *value = value_of(assignment, s->name);
        if (value) s->invalid = !s->parse(s->into, value);
    }
}

const char *settings_invalid(void) {
    for (struct setting *s = known; s < known + COUNT(known); s++)
        if (s->invalid) return s->name;
    return NULL;
}
