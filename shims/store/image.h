/* This process's image in a store: where it is, which chunks it needs, and the manifest that pins
 * them. What returns false has noted its trouble. */
#pragma once
#include "base/path.h"
#include "store/format.h"

/* The store that holds the image, or else the one that is to get it; empty if there is neither. */
const char *image_folder(void);

/* In place of the setting, until the process runs again. Empty takes the choice back. */
void image_choose(const char *folder);

/* The store that holds the image is now found here. */
void image_rehome(const char *folder);

/* Around each piece of work. `key` gets the key of the image's digests. */
bool image_begin(bool writing, struct key *key, const struct resources *resources);

/* If it was writing and is `complete`, success means that all of it is on disk and pinned. */
bool image_end(bool complete);

/* Any thread: the image relies on this chunk, which the store had or has just been given. */
bool image_add(const struct entry *entry, bool written);

/* While it watches, as it does once it is written, a dump by CRIU makes its pin stay. */
void image_watch(bool watching);

/* All of it is back on the GPU. */
void image_release(void);

void image_put_status(struct text *out);
void image_forget(void); /* in a forked child */
