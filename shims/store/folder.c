#include "store/folder.h"

#include <errno.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "store/crc.h"
#include "store/trouble.h"

#define LOCK_PATIENCE_NS (60 * SECOND)
enum { FOLDER_FLAGS = O_RDONLY | O_DIRECTORY | O_CLOEXEC, RENAME_WITHOUT_REPLACING = 1 };

static struct {
    long fd, lock;
    uint64_t largest_file; /* writing past RLIMIT_FSIZE would bring SIGXFSZ */
    char marker[FILE_NAME_ROOM];
} folder = {.fd = -1, .lock = -1};

struct seal seal_of(const char *magic) {
    struct seal seal = {.version = STORE_VERSION};
    memcpy(seal.magic, magic, sizeof seal.magic);
    return seal;
}

bool is_sealed(const char *magic, uint32_t crc, const void *tail, size_t length) {
    struct seal right = seal_of(magic);
    right.crc = crc_add(crc, tail, length - sizeof right.crc);
    return !memcmp((const char *)tail + length - sizeof right, &right, sizeof right);
}

static long fill_randomly(void *bytes, size_t count) {
    long got = sys(SYS_getrandom, bytes, count);
    return got == (long)count ? 0 : got < 0 ? got : -EIO;
}

long put_random(struct text *text) {
    uint64_t number = 0;
    long error = fill_randomly(&number, sizeof number);
    put_hex(text, &number, sizeof number);
    return error;
}

void folder_await_chunks(const char *marker) {
    struct text text = TEXT(folder.marker);
    *folder.marker = 0;
    put(&text, marker);
}

long folder_read(const char *name, int flags) {
    bool awaits = *folder.marker && folder.lock < 0; /* a writer looks for what may never come */
    for (;; nap(5 * MILLISECOND)) {
        bool may_come = awaits && !sys(SYS_faccessat, folder.fd, folder.marker, F_OK);
        long fd = sys(SYS_openat, folder.fd, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | flags);
        if (fd != -ENOENT || !may_come) return fd;
    }
}

static long write_parts(long fd, const struct iovec *parts, size_t count) {
    for (const struct iovec *part = parts; part < parts + count; part++)
        for (size_t at = 0; at < part->iov_len;) {
            long wrote = sys(SYS_write, fd, (char *)part->iov_base + at, part->iov_len - at);
            if (wrote > 0) at += (size_t)wrote;
            else if (wrote != -EINTR) return wrote ? wrote : -EIO;
        }
    return sys(SYS_fdatasync, fd);
}

/* Returns the length of the whole. */
static size_t finish_seal(struct iovec *parts, size_t count) {
    uint32_t crc = 0;
    size_t length = 0;
    for (size_t i = 0; i < count; i++) {
        crc = crc_add(crc, parts[i].iov_base, parts[i].iov_len - (i + 1 == count ? sizeof crc : 0));
        length += parts[i].iov_len;
    }
    memcpy((char *)parts[count - 1].iov_base + parts[count - 1].iov_len - sizeof crc, &crc,
           sizeof crc);
    return length;
}

static long give_name(const char *draft, const char *name, bool replace) {
    long fd = folder.fd;
    if (replace) return sys(SYS_renameat, fd, draft, fd, name);
    long error = sys(SYS_renameat2, fd, draft, fd, name, RENAME_WITHOUT_REPLACING);
    if (error != -EINVAL && error != -ENOSYS) return error;
    error = sys(SYS_linkat, fd, draft, fd, name, 0); /* as on NFS */
    if (!error) sys(SYS_unlinkat, fd, draft, 0);
    return error;
}

long folder_write(const char *name, struct iovec *parts, size_t count, bool replace) {
    char draft[FILE_NAME_ROOM];
    struct text text = TEXT(draft);
    put(&text, "drafts/");
    long error = finish_seal(parts, count) > folder.largest_file ? -EFBIG : put_random(&text);
    if (error) return error;
    long fd = sys(SYS_openat, folder.fd, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return fd;
    error = write_parts(fd, parts, count);
    sys(SYS_close, fd);
    if (!error) error = give_name(draft, name, replace);
    if (error) sys(SYS_unlinkat, folder.fd, draft, 0);
    return error;
}

bool folder_sync(const char *name) {
    long fd = folder_read(name, O_DIRECTORY), error = fd < 0 ? fd : sys(SYS_fsync, fd);
    if (fd >= 0) sys(SYS_close, fd);
    return !error || error == -EINVAL || trouble("cannot sync", name, error);
}

bool folder_is_on_disk(const char *path) {
    struct statfs where;
    return !sys(SYS_statfs, path, &where) && where.f_type != TMPFS_MAGIC &&
           (uint32_t)where.f_type != RAMFS_MAGIC;
}

/* Whoever owns a part could read the image, or swap it. */
static bool make_part(const char *name) {
    struct stat found;
    long error = sys(SYS_mkdirat, folder.fd, name, 0700), us = sys(SYS_geteuid);
    if (error && error != -EEXIST) return trouble("cannot make", name, error);
    if ((error = sys(SYS_newfstatat, folder.fd, name, &found, 0)))
        return trouble("cannot open", name, error);
    return found.st_uid == (uid_t)us || trouble("another user owns", name, 0);
}

static bool take_lock(void) {
    long error = folder.lock =
        sys(SYS_openat, folder.fd, "lock", O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    for (uint64_t began = now_ns(); folder.lock >= 0; nap(10 * MILLISECOND)) {
        error = sys(SYS_flock, folder.lock, LOCK_SH | LOCK_NB);
        if (error != -EWOULDBLOCK || now_ns() - began > LOCK_PATIENCE_NS) break;
    }
    return !error || trouble("cannot take the lock", "", error);
}

static long make_key(void) {
    struct key_file file = {.seal = seal_of(KEY_MAGIC)};
    long error = fill_randomly(&file.key, sizeof file.key);
    if (!error) error = folder_write("key", &(struct iovec){&file, sizeof file}, 1, false);
    return error == -EEXIST ? 0 : error; /* another writer was quicker */
}

static bool read_key(struct key *key) {
    char bytes[sizeof(struct key_file) + 1];
    long fd = folder_read("key", 0);
    if (fd == -ENOENT) {
        long error = make_key();
        if (error) return trouble("cannot write", "key", error);
        fd = folder_read("key", 0);
    }
    long got = fd < 0 ? fd : sys(SYS_read, fd, bytes, sizeof bytes);
    if (fd >= 0) sys(SYS_close, fd);
    if (got < 0) return trouble("cannot read", "key", got);
    if (got != sizeof(struct key_file) || !is_sealed(KEY_MAGIC, 0, bytes, (size_t)got))
        return trouble("its key is damaged, or is from a newer ckptscope", "", 0);
    memcpy(key, bytes, sizeof *key);
    return true;
}

static bool prepare_to_write(bool is_new, struct key *key) {
    struct rlimit limit = {0};
    sys(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
    folder.largest_file = limit.rlim_cur;
    return (!is_new || folder_sync("..")) && make_part("chunks") && make_part("images") &&
           make_part("drafts") && take_lock() && read_key(key) && folder_sync(".");
}

bool folder_open(const char *path, struct key *key_if_writing) {
    crc_prepare();
    long made = key_if_writing ? sys(SYS_mkdirat, AT_FDCWD, path, 0700) : -EEXIST;
    if ((folder.fd = sys(SYS_openat, AT_FDCWD, path, FOLDER_FLAGS)) < 0)
        return trouble("cannot open the folder", "", made && made != -EEXIST ? made : folder.fd);
    if (!key_if_writing || prepare_to_write(!made, key_if_writing)) return true;
    folder_close();
    return false;
}

void folder_close(void) {
    /* A child that was forked meanwhile shares the lock, so closing is not enough. */
    if (folder.lock >= 0) sys(SYS_flock, folder.lock, LOCK_UN);
    folder_forget();
}

void folder_forget(void) {
    long held[] = {folder.lock, folder.fd};
    folder.lock = folder.fd = -1;
    for (size_t i = 0; i < COUNT(held); i++)
        if (held[i] >= 0) sys(SYS_close, held[i]);
}
