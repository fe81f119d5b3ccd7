/* Leads each of the driver's actions past the participants. Only the service thread calls this. */
#pragma once
#include "base/path.h"
#include "control/message.h"

/* True on the service thread alone, during a checkpoint or a restore. */
extern THREAD_LOCAL bool in_phase;

/* Returns false if a participant answered the step, so that the driver must not see it. */
bool phase_begin(uint32_t action, uint32_t state, char *command);

/* Takes the driver's reply, and returns the result for the client. */
uint32_t phase_end(uint32_t result, uint32_t state);

bool phase_splits_toggles(void);

struct participants phase_participants(void);

void phase_forget(void); /* in a forked child */
