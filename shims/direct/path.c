#include "direct/path.h"

#include "base/machine.h"
#include "base/pass.h"
#include "base/settings.h"
#include "control/order.h"
#include "direct/away.h"
#include "direct/dead.h"
#include "direct/holding.h"
#include "direct/hooks.h"
#include "direct/mappings.h"
#include "direct/peers.h"
#include "direct/refill.h"
#include "direct/save.h"
#include "gate/gate.h"
#include "keepers/ram.h"
#include "keepers/store.h"

/* How long a lock waits for the program's calls to return, unless its timeout allows less. */
#define LOCK_PATIENCE_NS (5 * SECOND)
#define LAST_CHANCE_NS (50 * MILLISECOND)
/* For the program to empty its cache. An idle engine may look for work only once a second. */
#define DROP_PATIENCE_NS (2 * SECOND)
enum { LONGEST_WAIT_MS = 30000 }; /* for GPU memory; no command is answered meanwhile */

static struct {
    bool started;
    bool has_cuda; /* until the program initialises it, there is nothing to hook or to move */
    const char *why_not_hooked;
    uint32_t state; /* the driver's, after the last step */
    /* From the first unmap until all is back and checked. Meanwhile all regions stay held, also
     * those that a park has left on the GPU, and no unlock reaches the driver. */
    bool away;
    uint64_t waits_until_ns; /* for GPU memory, in the next refill */
    bool alone; /* it last left by parking, so the staging path's outcomes are older */
    const struct keeper *keeper; /* of the regions' chunks */
    struct direct_outcome checkpoint, restore, prepare;
} path = {.keeper = &ram_keeper};

void direct_expect(void) { path.started |= hooks_adopt(); }

void direct_start(const struct library *libcuda) {
    if (path.has_cuda || !hooks_adopt()) return;
    path.started = path.has_cuda = true;
    path.why_not_hooked = cuda_hook(libcuda, hooks_vet_argument);
}

static const char *reason_it_cannot_work(void) {
    if (settings_invalid()) return "a CKPTSCOPE_ variable has an invalid value";
    if (!path.started) return "the program was not started with the direct path";
    if (path.why_not_hooked || !path.has_cuda) return path.why_not_hooked;
    return cuda_is_hooked() ? NULL : "another tool has taken over libcuda's functions";
}

static const char *reason_to_stand_aside(void) {
    const char *why = reason_it_cannot_work();
    if (why) return why;
    if (!settings.direct || !settings.fast) return "it is switched off";
    return settings.max_ram && !*settings.store ? "it cannot keep to CKPTSCOPE_MAX_RAM" : NULL;
}

static void drop_copy(const struct resources *resources) {
    drop_chunks(path.keeper, OF_ALL_ON_THE_GPU);
    ram_release(resources);
}

enum purpose { TO_CHECKPOINT, TO_PARK, TO_COPY_AHEAD };

/* Returns NULL, or why there is nothing to copy. */
static const char *hold(enum purpose purpose) {
    const char *why = reason_to_stand_aside();
    if (why || path.away) return why;
    uint64_t total = hold_regions();
    /* A call that waits for the driver's lock may have looked an address up already. */
    if (purpose != TO_COPY_AHEAD && !gate_close(LAST_CHANCE_NS))
        return "a CUDA call of the program's had not returned when it was locked";
    if (total) return NULL;
    if (contexts_trouble()) return contexts_trouble();
    /* A job is parked as one, though some of its processes hold nothing. */
    return purpose == TO_PARK ? NULL : "the program has no memory that it can move";
}

/* What was being saved stays on the GPU. */
static void give_up(const struct resources *resources) {
    if (!path.away) let_go_of_regions();
    drop_copy(resources);
}

/* An image has one keeper. Returns whether that is this one now. */
static bool change_keeper(const struct keeper *keeper, struct work *work) {
    if (path.away) return keeper_did(work, direct_move_image(keeper, work->resources));
    if (keeper != path.keeper) drop_copy(work->resources);
    path.keeper = keeper;
    return true;
}

/* Returns whether the keeper has all of the regions that are now chosen. */
static bool copy_out(enum purpose purpose, const struct keeper *keeper, struct work *work) {
    struct direct_outcome *outcome = work->outcome;
    *outcome = (struct direct_outcome){0};
    work->keeper = keeper;
    if (change_keeper(keeper, work) && !(outcome->why_not = hold(purpose))) {
        pass_settle(work->resources); /* the last copy may still be going */
        drop_chunks(keeper, OF_THOSE_NOT_HELD);
        dead_note(purpose == TO_COPY_AHEAD);
        work->marks = FLAG_TO_STAGING | (ram_used() ? FLAG_REUSED : 0);
        if (purpose == TO_COPY_AHEAD ? save_ahead(work) : save(work)) return true;
    }
    outcome->total = held_on_gpu();
    give_up(work->resources);
    return false;
}

/* With the process locked, and perhaps parked in part. Returns whether `wanted` bytes are away now,
 * or all that can be. `held_bytes` is all that the process has on its GPUs, if the driver is to
 * save the rest of that next, and otherwise 0. */
static bool go_away(enum purpose purpose, uint64_t wanted, const struct resources *resources,
                    uint64_t held_bytes) {
    if (path.away && !held_on_gpu()) return true;
    const struct keeper *store = store_keeper();
    struct work work = {.resources = resources, .outcome = &path.checkpoint, .wanted = wanted};
    uint64_t began = now_ns();
    bool saved = copy_out(purpose, store ? store : &ram_keeper, &work);
    uint64_t rest = held_bytes - smaller(path.checkpoint.total, held_bytes);
    /* The driver would fault in its buffer regardless, and meet the OOM killer. */
    if (saved && !store && rest > memory_headroom("")) {
        saved = keeper_did(&work, "there is not enough free host memory for the driver's part");
        give_up(resources);
    }
    if (saved) unmap_regions(&work);
    path.away |= saved;
    away_changed();
    path.checkpoint.duration_ns = now_ns() - began;
    return saved;
}

/* Returns the result for the client. */
static uint32_t come_back(const struct resources *resources) {
    struct work work = {path.keeper, resources, .outcome = &path.restore,
                        .waits_until_ns = path.waits_until_ns};
    uint64_t began = now_ns();
    path.restore = (struct direct_outcome){0};
    path.waits_until_ns = 0;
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
    if (outcome->keeper_failed && store_keeper()) return outcome->result;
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

static void take_step(struct step *step) {
    uint32_t result;
    bool locked = step->state == STATE_LOCKED;
    if (step->action == ACTION_LOCK && step->state == STATE_RUNNING && !reason_to_stand_aside())
        close_gate_for(step->command);
    if (step->action == ACTION_CHECKPOINT && locked) path.alone = false;
    if (step->action == ACTION_CHECKPOINT && locked && !is_whole_toggle(step)) {
        if (!go_away(TO_CHECKPOINT, EVERYTHING, &step->resources, step->held_bytes) &&
            (result = result_of_failed_checkpoint()))
            answer(step, result);
    } else if (!path.away) {
        return;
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

static void before(struct step *step) {
    if (!path.started) return;
    gate_exempt_this_thread();
    take_step(step);
    if (step->action == ACTION_CHECKPOINT && !step->answered) work_end_streams();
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
                   (outcome->keeper_failed && path.keeper == &ram_keeper && !store_keeper());
    return done_unless(outcome->why_not, no_room           ? CODE_NO_ROOM
                                         : outcome->result ? CODE_FAILED
                                                           : CODE_UNABLE);
}

static bool is_number(const char *argument, uint64_t *number) {
    const char *end = scan_number(argument, number);
    return end && !*end;
}
#define NOT_A_NUMBER FAILURE(CODE_INVALID, "its argument is not a number")

static struct answer park_up_to(uint64_t wanted) {
    struct resources resources = resources_now();
    if (path.state != STATE_LOCKED) return FAILURE(CODE_WRONG_STATE, "it is not locked");
    if (wanted == EVERYTHING && !path.away && !reason_to_stand_aside()) peers_before_park();
    bool was_away = path.away, went = go_away(TO_PARK, wanted, &resources, 0);
    if (!path.away) peers_may_return();
    if (!was_away) path.alone = went;
    return went ? DONE : answer_of(&path.checkpoint);
}

static struct answer park(const char *unused) {
    (void)unused;
    return park_up_to(EVERYTHING);
}

static struct answer park_part(const char *bytes) {
    uint64_t wanted;
    return is_number(bytes, &wanted) ? park_up_to(wanted) : NOT_A_NUMBER;
}

static struct answer copy_ahead_up_to(uint64_t wanted) {
    struct resources resources = resources_now();
    struct work work = {.resources = &resources, .outcome = &path.prepare, .wanted = wanted};
    uint64_t began = now_ns();
    if (path.away || path.state > STATE_LOCKED)
        return FAILURE(CODE_WRONG_STATE, "its memory is not on the GPU");
    if (*settings.store) return FAILURE(CODE_UNABLE, "its image goes to a store, not to memory");
    if (copy_out(TO_COPY_AHEAD, &ram_keeper, &work)) let_go_of_regions();
    path.prepare.duration_ns = now_ns() - began;
    return answer_of(&path.prepare);
}

static struct answer copy_ahead(const char *unused) {
    (void)unused;
    return copy_ahead_up_to(EVERYTHING);
}

static struct answer copy_part_ahead(const char *bytes) {
    uint64_t wanted;
    return is_number(bytes, &wanted) ? copy_ahead_up_to(wanted) : NOT_A_NUMBER;
}

static struct answer await_room(const char *milliseconds) {
    uint64_t ms;
    if (!is_number(milliseconds, &ms)) return NOT_A_NUMBER;
    path.waits_until_ns = now_ns() + smaller(ms, LONGEST_WAIT_MS) * MILLISECOND;
    return DONE;
}

static struct answer drop_cache(const char *unused) {
    (void)unused;
    if (path.away || path.state == STATE_CHECKPOINTED)
        return FAILURE(CODE_WRONG_STATE, "it is suspended already");
    return done_unless(dead_ask(DROP_PATIENCE_NS), CODE_UNABLE);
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
    {"PARK", park},
    {"PARK_PART", park_part},
    {"COPY_AHEAD", copy_ahead},
    {"COPY_PART_AHEAD", copy_part_ahead},
    {"AWAIT_ROOM", await_room},
    {"DROP_CACHE", drop_cache},
    {"PATCH", patch},
    {"PREPARE", prepare},
    {0},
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
    drop_chunks(path.keeper, OF_ALL_ON_THE_GPU);
    const char *why = away_move(path.keeper, keeper, resources);
    away_changed();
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
    put_number_field(out, prefix, "dropped", outcome->dropped);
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
    put_number_field(out, "direct.", "dead", dead_on_gpu());
    put_number_field(out, "direct.", "drops", dead_is_heard());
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
    path = (__typeof__(path)){true, path.has_cuda, path.why_not_hooked, .keeper = &ram_keeper};
    gate_forget();
    away_forget();
    dead_forget();
    ram_forget();
    regions_forget();
    mappings_forget();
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
