/* Building and reading short strings without stdio, the locale or errno. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Always NUL-terminated; what does not fit is cut, unless `grow` makes room for it. */
struct text {
    char *start;
    size_t length, room;
    bool (*grow)(struct text *text); /* may be NULL */
};
#define TEXT(buffer) ((buffer)[0] = 0, (struct text){(buffer), 0, sizeof(buffer), NULL})

static inline void put_bytes(struct text *text, const char *bytes, size_t count) {
    while (count-- && (text->length + 1 < text->room || (text->grow && text->grow(text))))
        text->start[text->length++] = *bytes++;
    text->start[text->length] = 0;
}

static inline void put(struct text *text, const char *string) {
    put_bytes(text, string, strlen(string));
}

static inline void put_number(struct text *text, uint64_t number) {
    char digits[20], *first = digits + sizeof digits;
    do *--first = (char)('0' + number % 10);
    while (number /= 10);
    put_bytes(text, first, (size_t)(digits + sizeof digits - first));
}

static inline void put_hex(struct text *text, const void *bytes, size_t count) {
    for (const unsigned char *at = bytes; count--; at++) {
        put_bytes(text, &"0123456789abcdef"[*at >> 4], 1);
        put_bytes(text, &"0123456789abcdef"[*at & 15], 1);
    }
}

/* Reads the digits that follow any blanks. Returns where they end, or NULL if there are none. */
static inline const char *scan_number(const char *from, uint64_t *number) {
    from += strspn(from, " \t");
    if (*from < '0' || *from > '9') return NULL;
    for (*number = 0; *from >= '0' && *from <= '9'; from++) *number = *number * 10 + (*from - '0');
    return from;
}

/* The number on the line that starts with `label`. */
static inline bool scan_line(const char *lines, const char *label, uint64_t *number) {
    for (const char *at = lines; (at = strstr(at, label)); at++)
        if (at == lines || at[-1] == '\n') return scan_number(at + strlen(label), number) != NULL;
    return false;
}

static inline const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* What follows "name=" in `assignment`, or NULL if it assigns to something else. */
static inline const char *value_of(const char *assignment, const char *name) {
    size_t length = strlen(name);
    return !strncmp(assignment, name, length) && assignment[length] == '=' ? assignment + length + 1
                                                                           : NULL;
}
