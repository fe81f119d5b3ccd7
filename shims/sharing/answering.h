/* The thread that answers other processes. It starts at the program's first export or import, and
 * never waits for another process, so two processes cannot deadlock by asking each other. */
#pragma once
#include "sharing/links.h"

bool answering_start(void); /* on a thread of the program's. False if it cannot */
bool answering_has_started(void);

/* A process rests while it is locked and no call of the program's is past the gate. Only then does
 * it let an owner recall memory, or an importer give memory up. */
void answering_begin_rest(void);

/* False, and it goes on resting, if an owner has recalled memory that is not imported anew yet. */
bool answering_end_rest(void);

void answering_forget(void); /* in a forked child */
