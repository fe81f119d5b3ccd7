#include "sharing/path.h"

#include "control/order.h"
#include "direct/path.h"
#include "direct/peers.h"
#include "gate/gate.h"
#include "record/recorder.h"
#include "sharing/answering.h"
#include "sharing/descriptors.h"
#include "sharing/exports.h"
#include "sharing/imports.h"
#include "sharing/obstacles.h"
#include "sharing/on_host.h"
#include "sharing/watch.h"

#define LAST_CHANCE_NS (50 * MILLISECOND)
enum { SPARE_DESCRIPTORS = 32, REASON_ROOM = 256 };

static struct {
    bool has_left;  /* since a checkpoint or a park began, until the process runs */
    bool withdrawn; /* its exports, until it offers them again */
    bool recalled;  /* by all who hold them, so that they may move */
    uint64_t leave_ns, return_ns;
    char why_not[REASON_ROOM];  /* of the last step, or why a park left the shared memory */
    uint32_t awaited;           /* the owner for which the last unlock failed */
    char obstacle[REASON_ROOM]; /* in this control message */
} self;

static uint32_t this_process(void) { return (uint32_t)sys(SYS_getpid); }

/* For `for`: the next open link after that one, which it gives back, or the first. */
static struct link *next_link(struct link *link, bool to_owner) {
    if (link) link_put(link);
    for (link = link ? link + 1 : links; link < links + MAX_LINKS; link++) {
        if (!link_take(link)) continue;
        if (link->to_owner == to_owner) return link;
        link_put(link);
    }
    return NULL;
}
/* Neither may be left by a jump. */
#define EACH_OWNER(l) for (struct link *l = NULL; (l = next_link(l, true));)
#define EACH_IMPORTER(l) for (struct link *l = NULL; (l = next_link(l, false));)

static void blame_peer(struct text *why, const struct link *peer, enum reply reply) {
    if (why->length) return;
    put(why, "it shares GPU memory with process ");
    put_number(why, peer->pid);
    put(why, reply == REPLY_NO     ? ", which is not locked"
             : reply == REPLY_GONE ? ", which has ended"
                                   : ", which does not answer");
}

static void record(uint32_t step, uint64_t began, uint64_t bytes, bool failed) {
    if (bytes) record_step((struct step_record){step, began, bytes, .failed = failed});
}

/* Returns whether all who hold our exports have promised to import those kinds anew. */
static bool recall(unsigned kinds, struct text *why) {
    size_t count = exports_describe(false).count;
    if (may_have_outsider(why)) return false;
    if (!count) return true;
    if (descriptors_spare() < count + SPARE_DESCRIPTORS)
        return put(why, "its limit on open files leaves no room to export its memory again"), false;
    exports_withdraw();
    self.withdrawn = true;
    EACH_IMPORTER(link) {
        if (why->length || (!exports_are_held_by(link) && !exports_have_open_descriptors()))
            continue;
        link->absent = true;
        struct message question = {.what = ASK_RECALL, .flags = kinds};
        enum reply reply = link_ask(link, &question, NULL, PEER_PATIENCE_NS);
        if (reply == REPLY_NO) link->absent = false;
        if (reply != REPLY_YES && reply != REPLY_GONE && exports_are_held_by(link))
            blame_peer(why, link, reply);
    }
    if (why->length) return false;
    descriptors_set_aside(this_process());
    if (!exports_have_open_descriptors()) return true;
    put(why,
        "a descriptor of its GPU memory is on its way, or is open in a process that has not "
        "imported it, such as a forked child");
    return false;
}

static enum reply ask_leave(struct link *owner) {
    return link_ask(owner, &(struct message){.what = ASK_LEAVE}, NULL, PEER_PATIENCE_NS);
}

static bool begin_rest(void) {
    if (!gate_close(LAST_CHANCE_NS)) return false;
    answering_begin_rest();
    return true;
}

static bool shares_anything(void) {
    return exports_describe(false).count || imports_describe().bytes;
}

/* Under CRIU the thread that answers is frozen, and each process is unlocked before the next is
 * restored. */
static bool needs_answers(void) {
    bool needs = imports_describe().bytes || exports_have_open_descriptors();
    EACH_IMPORTER(link) needs |= exports_are_held_by(link);
    return needs;
}

/* CRIU could not save a link to a process outside the job, so those that serve nothing end here. */
static void leave_for_checkpoint(bool traced, struct text *why) {
    if (holds_what_cannot_return(why)) return;
    if (!answering_has_started()) {
        may_have_outsider(why);
        return;
    }
    if (traced && needs_answers())
        return put(why, "it shares GPU memory and is being traced, as by CRIU's own CUDA plugin");
    if (!begin_rest() && shares_anything())
        return put(why, "a CUDA call of its own had not returned when it was locked");
    self.has_left = true;
    EACH_OWNER(link) {
        enum reply reply = traced || why->length ? REPLY_NO : ask_leave(link);
        if (reply == REPLY_YES) descriptors_set_aside(link->pid);
        else if (imports_exist_from(link)) blame_peer(why, link, reply);
        else if (!why->length) link_hang_up(link);
    }
    if (why->length || !recall(ON_GPUS | ON_THE_HOST, why)) return;
    self.recalled = true;
    EACH_OWNER(link) {
        if (!why->length && imports_give_up(link, ON_GPUS | ON_THE_HOST))
            put(why, "the driver did not let it give up an import");
    }
    if (why->length) return;
    if (on_host_put_aside()) return put(why, "its exported host memory could not be copied");
    EACH_IMPORTER(link) if (!link->absent && !exports_are_held_by(link)) link_hang_up(link);
    links_stop_listening();
}

/* What cannot be agreed on stays on the GPU. Memory on the host always does. */
void peers_before_park(void) {
    uint64_t began = now_ns();
    struct text why = TEXT(self.why_not);
    if (!answering_has_started() || !begin_rest()) return;
    self.has_left = true;
    if (exports_describe(false).count) self.recalled = recall(ON_GPUS, &why);
    if (!self.recalled) peers_may_return();
    struct import_facts imported = imports_describe();
    EACH_OWNER(link) {
        if (!imported.fixed && imports_exist_from(link) && ask_leave(link) == REPLY_YES)
            imports_give_up(link, ON_GPUS);
    }
    self.leave_ns = now_ns() - began;
    self.return_ns = 0;
    record(STEP_UNSHARE, began, exports_describe(false).bytes + imported.bytes, false);
}

bool peers_allow_moves(void) { return self.recalled; }

/* After a failure the next step tries again. Only host memory must be back before the unlock: once
 * the process runs, it exports on request. */
void peers_may_return(void) {
    uint64_t began = now_ns();
    if (!self.has_left) return;
    self.recalled = false;
    links_listen();
    if (!self.withdrawn) return;
    self.withdrawn = on_host_bring_back() || exports_offer();
    self.return_ns += now_ns() - began;
    record(STEP_EXPORT, began, exports_describe(false).bytes, self.withdrawn);
}

bool sharing_is_away(void) {
    bool is_recalled = false;
    EACH_LINK(link) is_recalled |= link->recalled != 0;
    return self.has_left || is_recalled;
}

static void answer(struct step *step, uint32_t result) {
    step->answered = true;
    step->result = result;
}

static void before_all(struct step *step) {
    uint64_t began = now_ns();
    struct text why = TEXT(self.why_not);
    self.awaited = 0;
    if (step->action != ACTION_CHECKPOINT || step->state == STATE_CHECKPOINTED) return;
    bool is_whole_toggle = !memcmp(step->command, &(uint32_t){OP_TOGGLE}, sizeof(uint32_t));
    if (is_whole_toggle && answering_has_started())
        put(&why, "it was not locked in a step of its own");
    else if (is_whole_toggle || step->state == STATE_LOCKED)
        leave_for_checkpoint(step->resources.traced, &why);
    if (why.length) answer(step, RESULT_NOT_SUPPORTED);
    if (!self.has_left) return;
    self.leave_ns = now_ns() - began;
    self.return_ns = 0;
    record(STEP_UNSHARE, began, exports_describe(false).bytes + imports_describe().bytes,
           why.length);
}

static void after_all(struct step *step) {
    if (!answering_has_started()) return;
    if (step->state == STATE_LOCKED && !direct_is_away()) peers_may_return();
    if (step->state == STATE_LOCKED && gate_close(0)) answering_begin_rest();
    if (step->state != STATE_RUNNING || step->action != ACTION_UNLOCK) return;
    self.has_left = self.withdrawn = false;
    exports_end_offer();
    EACH_OWNER(link) link_tell(link, (struct message){.what = TELL_BACK});
}

static int fetch_descriptor(struct mark mark) {
    struct message question = {.what = ASK_DESCRIPTOR, .name = {mark.id, 0}};
    struct link *link = link_to_owner(mark.owner);
    int descriptor = DESCRIPTOR_NEVER;
    if (!link) return descriptor;
    enum reply reply = link_ask(link, &question, &descriptor, PEER_PATIENCE_NS);
    link_put(link);
    if (reply != REPLY_NOT_YET && reply != REPLY_SILENT) return descriptor;
    self.awaited = mark.owner;
    return DESCRIPTOR_NOT_YET;
}

/* It never waits for an owner that is not back, whose own unlock might be waiting for us. */
static uint32_t import_again(void) {
    uint64_t began = now_ns();
    struct text why = TEXT(self.why_not);
    uint32_t owner = 0;
    int result;
    self.has_left |= sharing_is_away();
    do {
        EACH_LINK(link) {
            unsigned kinds = atomic_exchange(&link->recalled, 0);
            if (kinds) imports_outdate(link, kinds), self.has_left = true;
        }
        if ((result = imports_renew(&owner)) == RESULT_NOT_READY) self.awaited = owner;
        if (!result && !descriptors_put_back(fetch_descriptor)) result = RESULT_NOT_READY;
    } while (!result && !answering_end_rest());
    if (result) {
        put(&why, "it has imported GPU memory from process ");
        put_number(&why, self.awaited ? self.awaited : owner);
        put(&why,
            self.awaited ? ", which is not back yet" : ", and the driver failed to do so again");
    }
    if (!self.has_left) return 0;
    self.return_ns += now_ns() - began;
    record(STEP_IMPORT, began, imports_describe().bytes, result);
    return (uint32_t)result;
}

static void before_driver(struct step *step) {
    uint32_t timeout_ms, result;
    if (!answering_has_started()) return;
    memcpy(&timeout_ms, step->command + TIMEOUT_OFFSET, sizeof timeout_ms);
    /* The call may be waiting for a rank that is locked already. The client can try again. */
    if (step->action == ACTION_LOCK && step->state == STATE_RUNNING && timeout_ms &&
        shares_anything() && !gate_close(MILLISECOND))
        answer(step, RESULT_NOT_READY);
    if (step->action != ACTION_UNLOCK || step->state != STATE_LOCKED) return;
    peers_may_return();
    if (self.withdrawn && (result = (uint32_t)on_host_bring_back())) {
        struct text why = TEXT(self.why_not);
        put(&why, "the driver failed to make its exported host memory again");
        return answer(step, result);
    }
    if (self.withdrawn) exports_offer();
    if ((result = import_again())) answer(step, result);
}

static void begin_message(void) {
    struct text why = TEXT(self.obstacle);
    holds_what_cannot_return(&why);
}

static struct answer find_outsiders(const char *unused) {
    (void)unused;
    if (*self.obstacle) return DONE;
    struct text why = TEXT(self.obstacle);
    may_have_outsider(&why);
    return DONE;
}

static const struct order orders[] = {{"FIND_OUTSIDERS", find_outsiders}, {0}};

static void put_peer(struct text *out, const struct link *link) {
    if (link->pid == this_process()) return;
    put_number(out, link->pid);
    put(out, ",");
}

static void put_status(struct text *out) {
    struct import_facts imported = imports_describe();
    put_field(out, "sharing.", "obstacle", self.obstacle);
    put_field(out, "sharing.", "why_not", self.why_not);
    if (!answering_has_started()) return;
    put_number_field(out, "sharing.", "pid", this_process());
    put_number_field(out, "sharing.", "exported", exports_describe(false).bytes);
    put_number_field(out, "sharing.", "imported", imported.bytes);
    put_number_field(out, "sharing.", "lost", imported.lost_bytes);
    put_number_field(out, "sharing.", "awaited", self.awaited);
    put_number_field(out, "sharing.", "leave_ns", self.leave_ns);
    put_number_field(out, "sharing.", "return_ns", self.return_ns);
    put(out, "sharing.owners=");
    EACH_OWNER(link) if (imports_exist_from(link)) put_peer(out, link);
    put_bytes(out, "", 1);
    put(out, "sharing.importers=");
    EACH_IMPORTER(link) if (exports_are_held_by(link)) put_peer(out, link);
    put_bytes(out, "", 1);
}

static void forget(void) {
    memset(&self, 0, sizeof self);
    answering_forget();
    links_forget();
    exports_forget();
    imports_forget();
    on_host_forget();
    watch_forget();
}

const struct participant sharing_outer = {
    .before = before_all,
    .after = after_all,
    .splits_toggles = answering_has_started,
    .begin_message = begin_message,
    .orders = orders,
    .put_status = put_status,
    .forget = forget,
};

const struct participant sharing_inner = {.before = before_driver};
