#include "direct/path.h"

#include "base/machine.h"
#include "base/pass.h"
#include "base/settings.h"
#include "control/order.h"
#include "direct/away.h"
#include "direct/holding.h"
#include "direct/hooks.h"
#include "direct/refill.h"
#include "direct/save.h"
#include "gate/gate.h"
#include "keepers/ram.h"
#include "keepers/store.h"

/* How long a lock waits for the program's calls to return, unless its timeout allows less. */
#define LOCK_PATIENCE_NS (5 * SECOND)
#define LAST_CHANCE_NS (50 * MILLISECOND)

static struct {
    bool started;
    const char *why_not_hooked;
    uint32_t state; /* the driver's, after the last step */
    /* From the first unmap until all is back and checked. Meanwhile the regions stay held, and no
     * unlock reaches the driver. */
    bool away;
    bool alone; /* it last left by parking, so the staging path's outcomes are older */
    const struct keeper *keeper; /* of the regions' chunks */
    struct direct_outcome checkpoint, restore, prepare;
} path = {.keeper = &ram_keeper};

void direct_start(const struct library *libcuda) {
    if (path.started || !hooks_adopt()) return;
    path.started = true;
    path.why_not_hooked = cuda_hook(libcuda, hooks_vet_argument);
}

static const char *reason_it_cannot_work(void) {
    if (settings_invalid()) return "a CKPTSCOPE_ variable has an invalid value";
    if (!path.started) return "the program was not started with the direct path";
    if (path.why_not_hooked) return path.why_not_hooked;
    return cuda_is_hooked() ? NULL : "another tool has taken over libcuda's functions";
}

static const char *reason_to_stand_aside(void) {
    const char *why = reason_it_cannot_work();
    if (why) return why;
    if (!settings.direct || !settings.fast) return "it is switched off";
    return settings.max_ram && !*settings.store ? "it cannot keep to CKPTSCOPE_MAX_RAM" : NULL;
}

static void drop_copy(const struct resources *resources) {
    drop_chunks(path.keeper, true);
    ram_release(resources);
}

enum purpose { TO_CHECKPOINT, TO_PARK, TO_COPY_AHEAD };

/* Returns NULL, or why there is nothing to copy. */
static const char *hold(enum purpose purpose, uint64_t *total) {
    const char *why = reason_to_stand_aside();
    if (why) return why;
    *total = hold_regions();
    /* A call that waits for the driver's lock may have looked an address up already. */
    if (purpose != TO_COPY_AHEAD && !gate_close(LAST_CHANCE_NS))
        return "a CUDA call of the program's had not returned when it was locked";
    if (*total) return NULL;
    if (contexts_trouble()) return contexts_trouble();
    /* A job is parked as one, though some of its processes hold nothing. */
    return purpose == TO_PARK ? NULL : "the program has no memory that it can move";
}

/* Returns whether the keeper has all of the regions that are now held. Otherwise none is held. */
static bool copy_out(enum purpose purpose, const struct keeper *keeper, struct work *work) {
    struct direct_outcome *outcome = work->outcome;
    *outcome = (struct direct_outcome){0};
    if (keeper != path.keeper) drop_copy(work->resources);
    work->keeper = path.keeper = keeper;
    outcome->why_not = hold(purpose, &outcome->total);
    if (!outcome->why_not) {
        pass_settle(work->resources); /* the last copy may still be going */
        drop_chunks(keeper, false);
        work->marks = FLAG_TO_STAGING | (ram_used() ? FLAG_REUSED : 0);
        if (purpose == TO_COPY_AHEAD ? save_ahead(work) : save(work)) return true;
    }
    let_go_of_regions();
    drop_copy(work->resources);
    return false;
}

/* With the process locked. Returns whether memory is away now. `held_bytes` is all that the process
 * has on its GPUs, if the driver is to save the rest of that next, and otherwise 0. */
static bool go_away(enum purpose purpose, const struct resources *resources, uint64_t held_bytes) {
    const struct keeper *store = store_keeper();
    struct work work = {.resources = resources, .outcome = &path.checkpoint};
    uint64_t began = now_ns();
    path.away = copy_out(purpose, store ? store : &ram_keeper, &work);
    uint64_t rest = held_bytes - smaller(path.checkpoint.total, held_bytes);
    /* The driver would fault in its buffer regardless, and meet the OOM killer. */
    if (path.away && !store && rest > memory_headroom("")) {
        path.away = keeper_did(&work, "there is not enough free host memory for the driver's part");
        let_go_of_regions();
        drop_copy(resources);
    }
    if (path.away) unmap_regions(&work);
    path.checkpoint.duration_ns = now_ns() - began;
    return path.away;
}

/* Returns the result for the client. */
static uint32_t come_back(const struct resources *resources) {
    struct work work = {path.keeper, resources, .outcome = &path.restore};
    uint64_t began = now_ns();
    path.restore = (struct direct_outcome){0};
    if (refill(&work)) {
        path.away = false;
        away_forget();
        let_go_of_regions();
        if (!settings.keep || path.keeper != &ram_keeper) drop_copy(resources);
    }
    path.restore.duration_ns = now_ns() - began;
    return path.restore.result;
}

/* After we failed, the driver may save everything itself, unless that would bring the OOM killer
 * or put in memory what was meant for a store. */
static uint32_t result_of_failed_checkpoint(void) {
    const struct direct_outcome *outcome = &path.checkpoint;
    if (outcome->keeper_failed && path.keeper != &ram_keeper) return outcome->result;
    bool fits = !outcome->keeper_failed && outcome->total <= memory_headroom("");
    return fits ? 0 : RESULT_OUT_OF_MEMORY;
}

static void answer(struct step *step, uint32_t result) {
    step->answered = true;
    step->result = result;
}

static bool is_whole_toggle(const struct step *step) {
    return !memcmp(step->command, &(uint32_t){OP_TOGGLE}, sizeof(uint32_t));
}

/* The calls that are under way must end before the driver's lock catches them. They get half of the
 * lock's timeout, and the driver the rest. */
static void close_gate_for(char *lock) {
    uint32_t timeout_ms;
    memcpy(&timeout_ms, lock + TIMEOUT_OFFSET, sizeof timeout_ms);
    uint64_t began = now_ns(), half_ns = timeout_ms * MILLISECOND / 2;
    if (gate_close(0)) return;
    gate_close(timeout_ms ? smaller(half_ns, LOCK_PATIENCE_NS) : LOCK_PATIENCE_NS);
    timeout_ms -= (uint32_t)(smaller(now_ns() - began, half_ns) / MILLISECOND);
    memcpy(lock + TIMEOUT_OFFSET, &timeout_ms, sizeof timeout_ms);
}

static void before(struct step *step) {
    uint32_t result;
    bool locked = step->state == STATE_LOCKED;
    if (!path.started) return;
    gate_exempt_this_thread();
    if (step->action == ACTION_LOCK && step->state == STATE_RUNNING && !reason_to_stand_aside())
        close_gate_for(step->command);
    if (step->action == ACTION_CHECKPOINT && locked) path.alone = false;
    if (!path.away) {
        if (step->action == ACTION_CHECKPOINT && locked && !is_whole_toggle(step) &&
            !go_away(TO_CHECKPOINT, &step->resources, step->held_bytes) &&
            (result = result_of_failed_checkpoint()))
            answer(step, result);
    } else if (is_whole_toggle(step)) { /* it could end in an unlock that we never see */
        answer(step, RESULT_WRONG_STATE);
    } else if (locked && step->action == ACTION_RESTORE) {
        answer(step, come_back(&step->resources));
    } else if (locked && step->action == ACTION_UNLOCK) {
        if ((result = come_back(&step->resources))) answer(step, result);
    } else if (step->action == ACTION_UNLOCK) {
        answer(step, RESULT_WRONG_STATE);
    }
}

static void after(struct step *step) {
    path.state = step->state;
    if (path.away && step->action == ACTION_RESTORE && !step->answered && !step->result)
        step->result = come_back(&step->resources);
    if (!path.away && step->state != STATE_LOCKED && step->state != STATE_CHECKPOINTED) gate_open();
}

static bool splits_toggles(void) { return path.away || (path.started && !reason_to_stand_aside()); }

static struct answer answer_of(const struct direct_outcome *outcome) {
    bool no_room = outcome->result == RESULT_OUT_OF_MEMORY ||
                   (outcome->keeper_failed && path.keeper == &ram_keeper);
    return done_unless(outcome->why_not, no_room           ? CODE_NO_ROOM
                                         : outcome->result ? CODE_FAILED
                                                           : CODE_UNABLE);
}

static struct answer park(const char *unused) {
    (void)unused;
    struct resources resources = resources_now();
    if (path.state != STATE_LOCKED) return FAILURE(CODE_WRONG_STATE, "it is not locked");
    if (!path.away) path.alone = go_away(TO_PARK, &resources, 0);
    return path.away ? DONE : answer_of(&path.checkpoint);
}

static struct answer copy_ahead(const char *unused) {
    (void)unused;
    struct resources resources = resources_now();
    struct work work = {.resources = &resources, .outcome = &path.prepare};
    uint64_t began = now_ns();
    if (path.away || path.state > STATE_LOCKED)
        return FAILURE(CODE_WRONG_STATE, "its memory is not on the GPU");
    if (*settings.store) return FAILURE(CODE_UNABLE, "its image goes to a store, not to memory");
    if (copy_out(TO_COPY_AHEAD, &ram_keeper, &work)) let_go_of_regions();
    path.prepare.duration_ns = now_ns() - began;
    return answer_of(&path.prepare);
}

static struct answer patch(const char *edit) {
    return done_unless(away_add_patch(edit), CODE_INVALID);
}

/* The staging path does the rest of this order. */
static struct answer prepare(const char *bytes) {
    struct resources resources = resources_now();
    if (!strcmp(bytes, "0") && !path.away) drop_copy(&resources);
    return DONE;
}

static const struct order orders[] = {
    {"PARK", park}, {"COPY_AHEAD", copy_ahead}, {"PATCH", patch}, {"PREPARE", prepare}, {0},
};

bool direct_is_away(void) { return path.away; }

uint64_t direct_away_on(const uint8_t uuid[16]) {
    uint64_t total = 0;
    EACH_REGION(region) {
        if (region->away && !memcmp(region->context->uuid, uuid, 16)) total += region->length;
    }
    return total;
}

const char *direct_move_image(const struct keeper *keeper, const struct resources *resources) {
    if (!path.away || keeper == path.keeper) return NULL;
    drop_chunks(path.keeper, false);
    const char *why = away_move(path.keeper, keeper, resources);
    if (!why) path.keeper = keeper;
    ram_release(resources);
    return why;
}

static void put_away(struct text *out) {
    char buffer[1024];
    struct text list = TEXT(buffer);
    uint32_t listed = 0;
    EACH_HELD_CONTEXT(context) {
        uint64_t away = direct_away_on(context->uuid);
        if (!away || listed >> context->device & 1) continue;
        listed |= 1u << context->device;
        put_hex(&list, context->uuid, sizeof context->uuid);
        put(&list, ":");
        put_number(&list, away);
        put(&list, ",");
    }
    put_field(out, "direct.", "away", buffer);
}

static void put_outcome(struct text *out, const char *prefix,
                        const struct direct_outcome *outcome) {
    if (!outcome->duration_ns) return;
    put_number_field(out, prefix, "total", outcome->total);
    put_number_field(out, prefix, "zero", outcome->zeros);
    put_number_field(out, prefix, "unchanged", outcome->unchanged);
    put_number_field(out, prefix, "packed", outcome->packed);
    put_number_field(out, prefix, "moved", outcome->moved);
    put_number_field(out, prefix, "ns", outcome->duration_ns);
    put_number_field(out, prefix, "transfer_ns", outcome->transfer_ns);
    put_field(out, prefix, "why_not", outcome->why_not);
    put_number_field(out, prefix, "code", answer_of(outcome).code);
}

static void put_status(struct text *out) {
    const char *why = reason_it_cannot_work();
    uint64_t tracked = 0;
    EACH_REGION(region) tracked += region->address && !region->fixed ? region->length : 0;
    put_number_field(out, "direct.", "enabled", settings.direct);
    put_field(out, "direct.", "why_not", why || tracked ? why : contexts_trouble());
    if (!path.started) return;
    put_number_field(out, "direct.", "parked", path.away && path.state == STATE_LOCKED);
    put_number_field(out, "direct.", "alone", path.alone);
    put_number_field(out, "direct.", "tracked", tracked);
    put_number_field(out, "direct.", "host", ram_used());
    put_number_field(out, "direct.", "table",
                     path.away ? (uintptr_t)away_describe(path.keeper) : 0);
    put_field(out, "direct.", "refused_call", hooks_refused_call());
    put_away(out);
    put_outcome(out, "direct.checkpoint.", &path.checkpoint);
    put_outcome(out, "direct.restore.", &path.restore);
    put_outcome(out, "direct.prepare.", &path.prepare);
}

static void forget(void) {
    if (!path.started) return;
    path = (__typeof__(path)){.started = true, path.why_not_hooked, .keeper = &ram_keeper};
    gate_forget();
    away_forget();
    ram_forget();
    regions_forget();
    contexts_forget();
    backed_forget();
}

const struct participant direct_path = {
    .before = before,
    .after = after,
    .splits_toggles = splits_toggles,
    .begin_message = gate_exempt_this_thread,
    .orders = orders,
    .features = "gate",
    .put_status = put_status,
    .forget = forget,
};
