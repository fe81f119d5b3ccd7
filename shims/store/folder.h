/* The store's folder, while it is open. Nothing stays open between pieces of work: CRIU would have
 * to save it. What returns false has noted its trouble. */
#pragma once
#include <sys/uio.h>

#include "base/text.h"
#include "store/format.h"

enum { FILE_NAME_ROOM = 96 };

/* For writing, it makes whatever is missing, reads the key, and takes the lock that keeps chunks
 * from being swept away until a manifest names them. */
bool folder_open(const char *path, struct key *key_if_writing);
void folder_close(void);
void folder_forget(void); /* in a forked child */

bool folder_sync(const char *name);
bool folder_is_on_disk(const char *path);

/* A chunk that is missing is waited for while the file of this name exists. Empty ends that. */
void folder_await_chunks(const char *marker);

/* Any thread may call the rest. This returns a descriptor or -errno. */
long folder_read(const char *name, int flags);

/* Writes and syncs a file, and only then gives it its name. The last part must end in a seal, whose
 * checksum this fills in. Returns 0 or -errno, which is -EEXIST if it may not `replace` one. */
long folder_write(const char *name, struct iovec *parts, size_t count, bool replace);

struct seal seal_of(const char *magic);

/* Whether `tail`, which ends in a seal, rightly ends a file whose earlier bytes have this `crc`. */
bool is_sealed(const char *magic, uint32_t crc, const void *tail, size_t length);

/* Appends 16 random hexadecimal digits. Returns 0 or -errno. */
long put_random(struct text *text);
