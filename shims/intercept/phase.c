#include "intercept/phase.h"

#include "base/parallel.h"
#include "base/settings.h"
#include "direct/path.h"
#include "guard/guard.h"
#include "sharing/path.h"
#include "staging/path.h"
#include "storing/path.h"

/* From the client's side to the driver's. */
static const struct participant *const participants[] = {
    &sharing_outer, &guard, &store_path, &direct_path, &sharing_inner, &staging_path,
};

#define EACH_PARTICIPANT(function)                                   \
    for (const struct participant *const *at = participants, *p;     \
         at < participants + COUNT(participants) && (p = *at); at++) \
        if (p->function)

THREAD_LOCAL bool in_phase;

static struct {
    struct step step;
    size_t entered; /* how many participants have had their turn */
} phase;

bool phase_begin(uint32_t action, uint32_t state, char *command) {
    if (phase.entered) phase_end(RESULT_WRONG_STATE, state); /* the last reply went unseen */
    struct step *step = &phase.step;
    *step = (struct step){action, state, .command = command, .resources = resources_now()};
    in_phase = action == ACTION_CHECKPOINT || action == ACTION_RESTORE;
    while (phase.entered < COUNT(participants) && !step->answered) {
        const struct participant *p = participants[phase.entered++];
        if (p->before) p->before(step);
    }
    step->command = NULL;
    return !step->answered;
}

uint32_t phase_end(uint32_t result, uint32_t state) {
    struct step *step = &phase.step;
    if (!phase.entered) return result;
    if (!step->answered) step->result = result;
    step->state = state;
    while (phase.entered) {
        const struct participant *p = participants[--phase.entered];
        if (p->after) p->after(step);
    }
    in_phase = false;
    return step->result;
}

bool phase_splits_toggles(void) {
    bool splits = false;
    EACH_PARTICIPANT(splits_toggles) splits |= p->splits_toggles();
    return splits;
}

struct participants phase_participants(void) {
    return (struct participants){participants, COUNT(participants)};
}

void phase_forget(void) {
    in_phase = false;
    phase.entered = 0;
    phase_workers.count = 0;
    EACH_PARTICIPANT(forget) p->forget();
}
