/* The chunk files of the open store. Any thread may call these. No byte is trusted before its
 * file's checksum has been seen to be right. */
#pragma once
#include "store/format.h"

/* Whether the store has a sound chunk with the entry's digest. If so, it fills in the rest. */
bool chunks_find(struct entry *entry);

/* The rest note their trouble when they return false. Writing mends a damaged file. */
bool chunks_write(const struct entry *entry, const char *bytes);

/* The stored bytes, into a page-aligned buffer of CHUNK_BYTES. What is not in the page cache is
 * read past it, unless it must go `through_cache`. */
bool chunks_read(const struct entry *entry, char *buffer, bool through_cache);

/* Makes CHUNK_BYTES of private memory read as the chunk, by mapping its file there if it `may_map`
 * and otherwise by filling it. */
bool chunks_place(const struct entry *entry, char *address, bool may_map);
