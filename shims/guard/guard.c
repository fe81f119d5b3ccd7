#include "guard/guard.h"

#include "base/settings.h"
#include "control/order.h"
#include "direct/path.h"
#include "guard/needs.h"
#include "staging/buffer.h"
#include "staging/spill.h"

/* Long enough for a client's next command, and so short that a dead client's order does no harm. */
#define FORCE_LASTS_NS (10 * SECOND)

static struct {
    uint32_t state; /* the driver's, as of the start or the end of the latest step */
    /* The last checkpoint. */
    struct checkpoint checkpoint;
    struct needs needs;
    bool empty; /* the process had no context, so it has no image and needs no room */
    /* The last restore. */
    const char *verdict;
    struct shortfall shortfall; /* if it was refused */
    uint64_t refusals;
    bool ruined;
    uint64_t forced_until_ns;
    /* Either of them. */
    char why_not[REASON_ROOM];
    uint64_t duration_ns;
    /* This control message. */
    bool survey_ordered;
} self;

static const char *const REFUSED = "refused";

static uint32_t this_process(void) { return (uint32_t)sys(SYS_getpid); }

static void stand_aside(const struct survey *survey, const char *otherwise) {
    struct text reason = TEXT(self.why_not);
    put(&reason, survey && *survey->failure ? survey->failure : otherwise);
}

/* What the direct path has taken off each GPU of the survey. */
static void count_away(const struct survey *survey, uint64_t away[static RM_MAX_GPUS]) {
    for (unsigned i = 0; i < survey->count; i++) away[i] = direct_away_on(survey->gpus[i].uuid);
}

static void begin_checkpoint(struct step *step) {
    struct checkpoint *checkpoint = &self.checkpoint;
    *checkpoint = (struct checkpoint){.was_running = self.state == STATE_RUNNING};
    survey_gpus(&checkpoint->before, this_process());
    step->held_bytes = survey_held(&checkpoint->before);
    checkpoint->held_nothing = !step->held_bytes && !*checkpoint->before.failure;
    /* The driver would checkpoint it, and could then never restore it. No setting allows that. */
    if (survey_imported(&checkpoint->before)) {
        step->answered = true;
        step->result = RESULT_NOT_SUPPORTED;
    }
    if (!settings.guard) checkpoint->before = (struct survey){0};
    count_away(&checkpoint->before, checkpoint->away_before);
}

static void end_checkpoint(void) {
    struct checkpoint *checkpoint = &self.checkpoint;
    struct range image = staging_live();
    checkpoint->image = image.base ? image.length : 0;
    count_away(&checkpoint->before, checkpoint->away_after);
    needs_learn(&self.needs, checkpoint);
    self.empty = checkpoint->held_nothing && !checkpoint->image;
    self.verdict = NULL;
    *self.why_not = 0;
    if (settings.guard && !self.empty && (!self.needs.count || *checkpoint->before.failure))
        stand_aside(&checkpoint->before, "the kernel module did not say which GPU it was using");
}

/* Returns the verdict. */
static const char *judge_restore(const char *command) {
    static const char *const UNCHECKED = "unchecked";
    bool forced = now_ns() < self.forced_until_ns;
    self.forced_until_ns = 0;
    if (forced) return "forced";
    if (!settings.guard || self.ruined) return UNCHECKED; /* a refusal would promise a later try */
    if (self.empty) return "admitted";
    if (!self.needs.count) {
        if (!*self.why_not) stand_aside(NULL, "it was not on guard at the checkpoint");
        return UNCHECKED;
    }
    struct survey survey;
    survey_gpus(&survey, 0);
    enum fit fit = needs_fit(&self.needs, &survey, command, &self.shortfall);
    *self.why_not = 0;
    if (fit != CANNOT_TELL) return fit == FITS ? "admitted" : REFUSED;
    stand_aside(&survey, survey.asleep ? "its GPU is not among those in use, so it is empty or gone"
                                       : "the GPU that it is to use cannot be found");
    return UNCHECKED;
}

static void before(struct step *step) {
    uint64_t start_ns = now_ns();
    self.state = step->state;
    if (step->action == ACTION_CHECKPOINT && step->state != STATE_CHECKPOINTED) {
        begin_checkpoint(step);
    } else if (step->action == ACTION_RESTORE && step->state == STATE_CHECKPOINTED) {
        if ((self.verdict = judge_restore(step->command)) == REFUSED) {
            self.refusals++;
            step->answered = true;
            step->result = RESULT_REFUSED;
        }
    } else {
        return;
    }
    self.duration_ns = now_ns() - start_ns;
}

static void after(struct step *step) {
    bool was_off_gpu = self.state == STATE_CHECKPOINTED;
    self.state = step->state;
    if (step->action == ACTION_CHECKPOINT || step->state != STATE_LOCKED) spill_unreserve();
    if (step->state == STATE_RUNNING || step->state == STATE_LOCKED) {
        self.needs.count = 0;
        self.ruined = self.empty = false;
    } else if (step->action == ACTION_CHECKPOINT && !was_off_gpu && !step->result) {
        end_checkpoint();
    } else if (step->action == ACTION_RESTORE && !step->answered) {
        self.ruined |= step->result == RESULT_OUT_OF_MEMORY;
    }
}

static void begin_message(void) { self.survey_ordered = false; }

/* Only while it is locked: a checkpoint or an unlock must follow, and either frees the space. */
static struct answer reserve_spill(const char *length) {
    uint64_t image;
    if (!parse_size(length, &image)) return FAILURE(CODE_INVALID, "the image's size makes no sense");
    if (self.state != STATE_LOCKED) return FAILURE(CODE_WRONG_STATE, "the process is not locked");
    return done_unless(spill_reserve(image), CODE_FAILED);
}

static struct answer force_restore(const char *on) {
    self.forced_until_ns = strcmp(on, "1") ? 0 : now_ns() + FORCE_LASTS_NS;
    return DONE;
}

static struct answer order_survey(const char *on) {
    self.survey_ordered = !strcmp(on, "1");
    return DONE;
}

static const struct order orders[] = {
    {"FORCE_RESTORE", force_restore},
    {"SURVEY_GPUS", order_survey},
    {"RESERVE_SPILL", reserve_spill},
    {0},
};

/* "UUID:FIRST:SECOND,", which checkpoint/shim/status.py reads. */
static void put_row(struct text *out, const uint8_t *uuid, uint64_t first, uint64_t second) {
    put_hex(out, uuid, UUID_SIZE);
    put(out, ":");
    put_number(out, first);
    put(out, ":");
    put_number(out, second);
    put(out, ",");
}

static void put_gpus(struct text *out, const char *key, const struct gpu *gpus, unsigned count) {
    put(out, key);
    for (unsigned i = 0; i < count; i++) put_row(out, gpus[i].uuid, gpus[i].held, gpus[i].free);
    put_bytes(out, "", 1);
}

static void put_status(struct text *out) {
    put_number_field(out, "guard.", "on", settings.guard);
    put_number_field(out, "guard.", "ruined", self.ruined);
    put_number_field(out, "guard.", "empty", self.empty);
    put_number_field(out, "guard.", "estimated", self.needs.count && self.needs.estimated);
    put_number_field(out, "guard.", "refusals", self.refusals);
    put_number_field(out, "guard.", "ns", self.duration_ns);
    put_field(out, "guard.", "verdict", self.verdict);
    put_gpus(out, "guard.needs=", self.needs.gpus, self.needs.count);
    if (self.verdict == REFUSED) {
        put(out, "guard.shortfall=");
        put_row(out, self.shortfall.uuid, self.shortfall.needed, self.shortfall.free);
        put_bytes(out, "", 1);
    }
    struct survey survey = {0};
    if (self.survey_ordered) {
        survey_gpus(&survey, this_process());
        put_gpus(out, "guard.survey=", survey.gpus, survey.count);
    }
    put_field(out, "guard.", "why_not", *survey.failure ? survey.failure : self.why_not);
}

static void forget(void) {
    spill_unreserve();
    memset(&self, 0, sizeof self);
}

const struct participant guard = {
    .before = before,
    .after = after,
    .begin_message = begin_message,
    .orders = orders,
    .features = "refuses_imports",
    .put_status = put_status,
    .forget = forget,
};
