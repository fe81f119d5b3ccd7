#include "storing/path.h"

#include <errno.h>

#include "base/settings.h"
#include "control/order.h"
#include "direct/path.h"
#include "keepers/store.h"
#include "record/recorder.h"
#include "store/folder.h"
#include "store/image.h"
#include "store/trouble.h"
#include "storing/staged.h"

static bool recorded(bool (*move)(const struct resources *), const struct step *step) {
    struct step_record record = {STEP_STORE, now_ns(), .marks = FLAG_STORE};
    record.failed = !move(&step->resources);
    record_step(record);
    return !record.failed;
}

static void before(struct step *step) {
    trouble_clear();
    /* While the state is unknown, a toggle that restores is shown to us as a checkpoint. */
    bool may_restore = step->action == ACTION_RESTORE ||
                       (step->action == ACTION_CHECKPOINT && step->state == STATE_UNKNOWN);
    if (may_restore && staged_away() && !recorded(staged_recall, step)) {
        step->answered = true;
        step->result = RESULT_OPERATING_SYSTEM;
    }
}

static void after(struct step *step) {
    if (step->result) return;
    if (step->state == STATE_CHECKPOINTED) {
        /* If this fails, the image is whole and in memory, as it is without a store. */
        if (*image_folder()) recorded(staged_evict, step);
    } else if (step->action != ACTION_LOCK && !direct_is_away() && !staged_away()) {
        image_release();
        keeper_reads_through_cache = false;
        folder_await_chunks("");
        if (step->state == STATE_RUNNING) image_choose("");
    }
}

/* The answer to an order that began with `trouble_clear`. */
static struct answer outcome(void) {
    int error = trouble_errno();
    bool is_full = error == ENOSPC || error == EDQUOT || error == EFBIG;
    bool is_damaged = error == EBADMSG || error == ENOENT;
    return done_unless(trouble_text(), is_full      ? CODE_NO_ROOM
                                       : is_damaged ? CODE_DAMAGED
                                                    : CODE_FAILED);
}

/* Tries the folder too, so that a client learns of a bad one before anything has happened. */
static struct answer choose(const char *folder) {
    struct key key;
    trouble_clear();
    if (strlen(folder) >= PATH_ROOM) trouble("its path is too long", "", 0);
    else if (!*folder || folder_open(folder, &key)) image_choose(folder);
    folder_close();
    return outcome();
}

static struct answer moved_to(const char *folder) {
    trouble_clear();
    if (strlen(folder) >= PATH_ROOM) trouble("its path is too long", "", 0);
    else image_rehome(folder);
    return outcome();
}

static struct answer prefetched(const char *unused) {
    (void)unused;
    keeper_reads_through_cache = true;
    return DONE;
}

/* Moves to the store whatever of the image is still in memory. */
static struct answer finish(const char *unused) {
    (void)unused;
    struct resources resources = resources_now();
    trouble_clear();
    if (!*image_folder()) return DONE;
    const char *why_not = direct_move_image(&keeper_of_store, &resources);
    if (why_not) trouble(why_not, "", 0);
    else staged_evict(&resources);
    return outcome();
}

static struct answer recall(const char *unused) {
    (void)unused;
    struct resources resources = resources_now();
    trouble_clear();
    staged_recall(&resources);
    return outcome();
}

static struct answer arriving(const char *marker) {
    folder_await_chunks(marker);
    return DONE;
}

static struct answer watch(const char *argument) {
    image_watch(*argument == '1');
    return DONE;
}

static const struct order orders[] = {
    {"STORE_CHOOSE", choose}, {"STORE_MOVED_TO", moved_to}, {"STORE_PREFETCHED", prefetched},
    {"STORE_FINISH", finish}, {"STORE_RECALL", recall},     {"STORE_WATCH", watch},
    {"STORE_ARRIVING", arriving}, {0},
};

static void put_status(struct text *out) {
    image_put_status(out);
    put_number_field(out, "store.", "staging", staged_away());
    trouble_put_status(out);
}

static void forget(void) {
    image_forget();
    staged_forget();
    trouble_clear();
}

const struct participant store_path = {
    .before = before,
    .after = after,
    .orders = orders,
    .put_status = put_status,
    .forget = forget,
};
