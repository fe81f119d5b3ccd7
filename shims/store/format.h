/* The files of a store, little-endian. store/formats.py reads them, docs/snapshots.md describes
 * them, and tests/store/test_formats.py holds both sides to a frozen store. */
#pragma once
#include "base/chunk.h"

enum { STORE_VERSION = 1, STORE_BLOCK = 4096 };

/* The end of every file. `crc` is zlib's CRC-32 of all that comes before it. */
struct seal {
    char magic[8];
    uint32_t version, crc;
};

#define KEY_MAGIC "CKPTSKEY"
#define CHUNK_MAGIC "CKPTCHNK"
#define MANIFEST_MAGIC "CKPTIMAG"

/* key */
struct key_file {
    struct key key;
    struct seal seal;
};

/* A chunk as it is stored. */
struct entry {
    struct digest digest;
    uint32_t length, encoding;
};
_Static_assert(CHUNK_RAW == 2 && CHUNK_PACKED == 3, "stores hold these numbers");

/* chunks/DIGEST.raw or .packed: the bytes, zeros up to a whole STORE_BLOCK, and then this. With
 * nothing in front of them, the bytes can be mapped, or read past the page cache. */
struct trailer {
    struct entry entry;
    struct seal seal;
};

/* Tells a process from every other, on any host, and from copies of it that CRIU made. */
struct owner {
    uint64_t pid, pid_namespace, started;
    char boot[40];
};

enum { MANIFEST_DUMPED = 1 }; /* a CRIU dump may need it */

/* images/NAME: this, then the entries in no order, and a seal. */
struct manifest {
    uint64_t flags, created; /* in seconds since 1970 */
    struct owner owner;
    char host[64];
};
