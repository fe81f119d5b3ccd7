/* The gate holds the program's calls while its memory is away. The driver's lock is not enough for
 * that: a copy looks its address up before it waits for the lock, and other calls never wait. */
#pragma once
#include "base/sys.h"

/* Around a call, on the program's own thread. `gate_enter` waits while the gate is closed. It
 * returns false within a call that has entered already, and then no `gate_leave` follows. */
bool gate_enter(void);
void gate_leave(void);

/* For a thread of ours that must not wait. After true, `gate_leave` follows. */
bool gate_try_enter(void);

/* The rest is for the service thread. */

/* From now on, its own calls pass. */
void gate_exempt_this_thread(void);

/* Holds all new calls, and waits up to that long for those that have entered. Returns whether none
 * is left. The gate stays closed either way. */
bool gate_close(uint64_t patience_ns);
void gate_open(void);

void gate_forget(void); /* in a forked child */
