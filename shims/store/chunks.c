#include "store/chunks.h"

#include <errno.h>

#include "store/crc.h"
#include "store/folder.h"
#include "store/trouble.h"

enum { DAMAGED = -EBADMSG, PIECE = 32 << 10 /* half of a worker's stack */ };

struct name {
    char text[FILE_NAME_ROOM];
};

static struct name name_of(const struct entry *entry) {
    struct name name;
    struct text text = TEXT(name.text);
    put(&text, "chunks/");
    put_hex(&text, &entry->digest, sizeof entry->digest);
    put(&text, entry->encoding == CHUNK_RAW ? ".raw" : ".packed");
    return name;
}

static size_t padded(const struct entry *entry) { return round_up(entry->length, STORE_BLOCK); }

static bool is_same(const struct entry *a, const struct entry *b) {
    return !memcmp(a, b, sizeof *a);
}

static bool unreadable(const struct entry *entry, long error) {
    struct name name = name_of(entry);
    return trouble(error == DAMAGED ? "there is damage in" : "cannot read", name.text, error);
}

static long read_exactly(long fd, void *to, size_t length, size_t offset) {
    for (size_t at = 0; at < length;) {
        long got = sys(SYS_pread64, fd, (char *)to + at, length - at, offset + at);
        if (got > 0) at += (size_t)got;
        else if (got != -EINTR) return got ? got : DAMAGED;
    }
    return 0;
}

/* Reads all of the file, and sets the entry's length. Returns 0 or -errno. */
static long check(long fd, struct entry *entry) {
    char piece[PIECE];
    struct trailer trailer;
    long size = sys(SYS_lseek, fd, 0, SEEK_END), error = 0;
    size_t body = (size_t)size - sizeof trailer;
    uint32_t crc = 0;
    if (size < 0) return size;
    if (!body || body > CHUNK_BYTES) return DAMAGED;
    for (size_t at = 0; at < body && !error; at += PIECE)
        if (!(error = read_exactly(fd, piece, smaller(PIECE, body - at), at)))
            crc = crc_add(crc, piece, smaller(PIECE, body - at));
    if (error || (error = read_exactly(fd, &trailer, sizeof trailer, body))) return error;
    entry->length = entry->encoding == CHUNK_RAW ? CHUNK_BYTES : trailer.entry.length;
    bool sound = is_sealed(CHUNK_MAGIC, crc, &trailer, sizeof trailer) &&
                 is_same(&trailer.entry, entry) && padded(entry) == body;
    return sound ? 0 : DAMAGED;
}

/* Returns a descriptor or -errno, and sets the entry's length. */
static long open_checked(struct entry *entry) {
    struct name name = name_of(entry);
    long fd = folder_read(name.text, 0);
    if (fd < 0) return fd;
    sys(SYS_fadvise64, fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    long error = check(fd, entry);
    if (error) sys(SYS_close, fd);
    return error ? error : fd;
}

static bool is_sound(struct entry *entry) {
    long fd = open_checked(entry);
    if (fd >= 0) sys(SYS_close, fd);
    return fd >= 0;
}

bool chunks_find(struct entry *entry) {
    entry->encoding = CHUNK_PACKED;
    if (is_sound(entry)) return true;
    entry->encoding = CHUNK_RAW;
    return is_sound(entry);
}

bool chunks_write(const struct entry *entry, const char *bytes) {
    static char zeros[STORE_BLOCK];
    struct name name = name_of(entry);
    struct trailer trailer = {*entry, seal_of(CHUNK_MAGIC)};
    struct iovec parts[] = {{(char *)bytes, entry->length},
                            {zeros, padded(entry) - entry->length},
                            {&trailer, sizeof trailer}};
    struct entry there = *entry;
    /* An image may hold the same chunk many times, and others may be writing it too. */
    long error = is_sound(&there) ? -EEXIST : folder_write(name.text, parts, COUNT(parts), false);
    if (error == -EEXIST) {
        if (!is_sound(&there)) error = folder_write(name.text, parts, COUNT(parts), true);
        else if (is_same(&there, entry)) error = 0;
    }
    return !error || trouble("cannot write", name.text, error);
}

/* A read would start to bring in what it finds missing. */
static bool is_cached(long fd, size_t length) {
    unsigned char pages[CHUNK_BYTES / STORE_BLOCK] = {0};
    long mapped = sys(SYS_mmap, NULL, length, PROT_NONE, MAP_SHARED, fd, 0);
    if (failed(mapped)) return true;
    bool known = !sys(SYS_mincore, mapped, length, pages);
    sys(SYS_munmap, mapped, length);
    return !known || pages[(length - 1) / page_size() / 2] & 1;
}

/* Not every file system, and not every kind of memory, allows this. */
static bool read_direct(const char *name, char *buffer, size_t length, char *last_block) {
    struct iovec parts[] = {{buffer, length}, {last_block, STORE_BLOCK}};
    long fd = folder_read(name, O_DIRECT);
    if (fd < 0) return false;
    long got = sys(SYS_readv, fd, parts, COUNT(parts));
    sys(SYS_close, fd);
    return got == (long)(length + sizeof(struct trailer));
}

bool chunks_read(const struct entry *entry, char *buffer, bool through_cache) {
    _Alignas(STORE_BLOCK) char last[STORE_BLOCK];
    struct name name = name_of(entry);
    size_t body = padded(entry);
    long fd = body && body <= CHUNK_BYTES ? folder_read(name.text, 0) : DAMAGED, error = 0;
    if (fd < 0) return unreadable(entry, fd);
    if (through_cache || is_cached(fd, body) || !read_direct(name.text, buffer, body, last)) {
        error = read_exactly(fd, buffer, body, 0);
        if (!error) error = read_exactly(fd, last, sizeof(struct trailer), body);
    }
    sys(SYS_close, fd);
    if (!error && (memcmp(last, entry, sizeof *entry) ||
                   !is_sealed(CHUNK_MAGIC, crc_add(0, buffer, body), last, sizeof(struct trailer))))
        error = DAMAGED;
    return !error || unreadable(entry, error);
}

static long unpack(long fd, size_t length, char *to) {
    long packed = sys(SYS_mmap, NULL, length, PROT_READ, MAP_PRIVATE | MAP_POPULATE, fd, 0);
    if (failed(packed)) return packed;
    bool done = chunk_unpack(to, (const char *)packed, length);
    sys(SYS_munmap, packed, length);
    return done ? 0 : DAMAGED;
}

static long map(long fd, char *address) {
    long mapped =
        sys(SYS_mmap, address, CHUNK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, fd, 0);
    return failed(mapped) ? mapped : 0;
}

bool chunks_place(const struct entry *entry, char *address, bool may_map) {
    if (entry->encoding == CHUNK_RAW && !may_map) return chunks_read(entry, address, true);
    struct entry there = *entry;
    long fd = open_checked(&there);
    if (fd < 0) return unreadable(entry, fd);
    long error = there.encoding == CHUNK_RAW ? map(fd, address) : unpack(fd, there.length, address);
    sys(SYS_close, fd);
    return !error || unreadable(entry, error);
}
