/* Lists the files that a program opens while it starts, so that its snapshot can be known to be
 * stale when one of them changes. The list is the file that CKPTSCOPE_READS names, and it ends when
 * that file is removed. Without the variable, calls only pass through. snapshots/inputs.py reads
 * it.
 *
 * A path is listed as the program spelled it, with its links, since those can be repointed. */
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/text.h"
#include "replica/next.h"

static char list[PATH_MAX];
static atomic_bool listing;

static void put_folder(struct text *line, int folder) {
    char link[40], *end = line->start + line->length;
    struct text name = TEXT(link);
    size_t room = line->room - line->length - 1;
    put(&name, "/proc/self/fd/");
    put_number(&name, (uint64_t)folder);
    long length = folder == AT_FDCWD ? sys(SYS_getcwd, end, room) - 1
                                     : sys(SYS_readlinkat, AT_FDCWD, link, end, room);
    if (length > 0) line->length += (size_t)length;
    put(line, "/");
}

/* "USE DEVICE INODE CHANGED_NS PATH" and a NUL. The use is to read, to update or to write. */
__attribute__((noinline)) static void add(int fd, int folder, const char *path) {
    struct stat file;
    if (sys(SYS_fstat, fd, &file) || !S_ISREG(file.st_mode)) return;
    long access = sys(SYS_fcntl, fd, F_GETFL) & (O_ACCMODE | O_APPEND);
    char buffer[PATH_MAX + 80];
    struct text line = TEXT(buffer);
    put(&line, access == O_RDONLY ? "r" : access == O_RDWR && file.st_size ? "u" : "w");
    uint64_t changed_ns = (uint64_t)file.st_ctim.tv_sec * SECOND + (uint64_t)file.st_ctim.tv_nsec;
    uint64_t numbers[] = {file.st_dev, file.st_ino, changed_ns};
    for (size_t i = 0; i < COUNT(numbers); i++) {
        put(&line, " ");
        put_number(&line, numbers[i]);
    }
    put(&line, " ");
    if (*path != '/') put_folder(&line, folder);
    put(&line, path);

    /* It is opened each time: a descriptor that we kept could be closed, or end up in a dump. */
    long out = sys(SYS_openat, AT_FDCWD, list, O_WRONLY | O_APPEND | O_CLOEXEC | O_NOFOLLOW);
    if (out == -ENOENT) listing = false;
    if (out < 0) return;
    /* A list with a gap would pass a stale snapshot, so then there is to be none. */
    if (sys(SYS_write, out, buffer, line.length + 1) != (long)line.length + 1)
        sys(SYS_unlinkat, AT_FDCWD, list, 0);
    sys(SYS_close, out);
}

static int noted(int fd, int folder, const char *path) {
    if (fd >= 0 && listing) add(fd, folder, path);
    return fd;
}

static int plain_open(int folder, const char *path, int flags, int mode) {
    return (int)as_libc(sys(SYS_openat, folder, path, flags, mode));
}

/* The mode is there only with these flags. */
#define MODE_AFTER(flags)                                                                        \
    ({                                                                                           \
        va_list rest;                                                                            \
        va_start(rest, flags);                                                                   \
        int given = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0; \
        va_end(rest);                                                                            \
        given;                                                                                   \
    })

/* Defines `symbol` under another name in C, since libc's headers may redirect the real one. */
#define INTERPOSE(symbol, type, ...)                               \
    static struct next next_##symbol = {.name = #symbol};          \
    __attribute__((constructor)) static void find_##symbol(void) { \
        next_function(&next_##symbol);                             \
    }                                                              \
    EXPORT type on_##symbol(__VA_ARGS__) __asm__(#symbol);         \
    type on_##symbol(__VA_ARGS__)

#define OPEN(symbol)                                                                       \
    INTERPOSE(symbol, int, const char *path, int flags, ...) {                             \
        int (*next)(const char *, int, ...) = next_function(&next_##symbol);               \
        int mode = MODE_AFTER(flags);                                                      \
        int fd = next ? next(path, flags, mode) : plain_open(AT_FDCWD, path, flags, mode); \
        return noted(fd, AT_FDCWD, path);                                                  \
    }

#define OPEN_AT(symbol)                                                                          \
    INTERPOSE(symbol, int, int folder, const char *path, int flags, ...) {                       \
        int (*next)(int, const char *, int, ...) = next_function(&next_##symbol);                \
        int mode = MODE_AFTER(flags);                                                            \
        int fd = next ? next(folder, path, flags, mode) : plain_open(folder, path, flags, mode); \
        return noted(fd, folder, path);                                                          \
    }

#define OPEN_STREAM(symbol)                                                        \
    INTERPOSE(symbol, FILE *, const char *path, const char *mode) {                \
        FILE *(*next)(const char *, const char *) = next_function(&next_##symbol); \
        if (!next) return errno = ENOSYS, NULL;                                    \
        FILE *stream = next(path, mode);                                           \
        if (stream && listing) add(fileno(stream), AT_FDCWD, path);                \
        return stream;                                                             \
    }

OPEN(open)
OPEN(open64)
OPEN(__open_2) /* these are what _FORTIFY_SOURCE calls */
OPEN(__open64_2)
OPEN_AT(openat)
OPEN_AT(openat64)
OPEN_STREAM(fopen)
OPEN_STREAM(fopen64)

__attribute__((constructor)) static void begin_listing(void) {
    const char *path = getenv("CKPTSCOPE_READS");
    if (!path || *path != '/' || strlen(path) >= sizeof list) return;
    strcpy(list, path);
    listing = true;
    int saved = errno;
    const char *program = (const char *)getauxval(AT_EXECFN);
    long fd = program ? sys(SYS_openat, AT_FDCWD, program, O_PATH | O_CLOEXEC) : -1;
    if (noted((int)fd, AT_FDCWD, program) >= 0) sys(SYS_close, fd);
    errno = saved;
}
