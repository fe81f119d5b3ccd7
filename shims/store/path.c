#include "store/path.h"

#include "base/settings.h"
#include "direct/path.h"
#include "store/folder.h"
#include "store/image.h"
#include "store/keeper.h"
#include "store/staged.h"
#include "store/trouble.h"

const struct keeper *store_keeper(void) { return *image_folder() ? &keeper_of_store : NULL; }

static void before(struct step *step) {
    trouble_clear();
    /* While the state is unknown, a toggle that restores is shown to us as a checkpoint. */
    bool may_restore = step->action == ACTION_RESTORE ||
                       (step->action == ACTION_CHECKPOINT && step->state == STATE_UNKNOWN);
    if (may_restore && !staged_recall(&step->resources)) {
        step->answered = true;
        step->result = RESULT_OPERATING_SYSTEM;
    }
}

static void after(struct step *step) {
    if (step->result) return;
    if (step->state == STATE_CHECKPOINTED) {
        /* If this fails, the image is whole and in memory, as it is without a store. */
        if (*image_folder()) staged_evict(&step->resources);
    } else if (step->action != ACTION_LOCK && !direct_is_away() && !staged_away()) {
        image_release();
        keeper_reads_through_cache = false;
        if (step->state == STATE_RUNNING) image_choose("");
    }
}

/* Tries the folder too, so that a client learns of a bad one before anything has happened. */
static void choose(const char *folder) {
    struct key key;
    if (strlen(folder) >= PATH_ROOM) trouble("its path is too long", "", 0);
    else if (!*folder || folder_open(folder, &key)) image_choose(folder);
    folder_close();
}

static void move_to_store(const struct resources *resources) {
    if (!*image_folder()) return;
    const char *why_not = direct_move_image(&keeper_of_store, resources);
    if (why_not) trouble(why_not, "", 0);
    else staged_evict(resources);
}

/* checkpoint/driver/store.py gives these orders. */
static bool take_order(const char *item) {
    const char *value;
    if (strncmp(item, "STORE_", strlen("STORE_"))) return false;
    struct resources resources = resources_now();
    trouble_clear();
    if ((value = value_of(item, "STORE_CHOOSE"))) choose(value);
    else if ((value = value_of(item, "STORE_MOVED_TO"))) image_rehome(value);
    else if (value_of(item, "STORE_PREFETCHED")) keeper_reads_through_cache = true;
    else if (value_of(item, "STORE_FINISH")) move_to_store(&resources);
    else if (value_of(item, "STORE_RECALL")) staged_recall(&resources);
    return true;
}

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
    .take_order = take_order,
    .put_status = put_status,
    .forget = forget,
};
