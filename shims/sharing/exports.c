#include "sharing/exports.h"

#include <string.h>

#include "base/layout.h"
#include "direct/hooks.h"
#include "gate/gate.h"
#include "sharing/descriptors.h"

enum { HANDLE_AS_FABRIC = 8 };

/* One for each region, by its number. It counts while an own region is `shared`. */
struct share {
    struct share_name name;
    atomic_uint given, claimed; /* descriptors that the program got, and that peers imported */
    bool as_fabric;
    int ready; /* exported ahead, or -1. It needs `offering` */
    /* By link. Only the thread that answers changes them, and it adds one only under the region's
     * claim. */
    _Atomic uint8_t holds[MAX_LINKS];
};

static struct {
    _Atomic(struct share *) shares;
    atomic_bool withdrawn;
    atomic_bool has_unlisted; /* descriptors of memory that is no share, ever */
    claim offering;
} self;

static struct share *share_of(const struct region *region) {
    return self.shares + (region - regions_begin());
}

static bool is_export(const struct region *region) {
    return region->shared && region->kind != REGION_IMPORTED;
}
#define EACH_EXPORT(r) EACH_REGION(r) if (is_export(r))

static bool have_table(void) {
    size_t length = MAX_REGIONS * sizeof(struct share);
    struct share *made = self.shares ? NULL : map_zeros(length);
    if (made && !atomic_compare_exchange_strong(&self.shares, &(struct share *){NULL}, made))
        unmap(made, length);
    return self.shares;
}

static void begin_share(struct region *region, struct share_name name) {
    *share_of(region) = (struct share){.name = name, .ready = -1};
    region->shared = true;
}

static bool is_named(const struct region *region, struct share_name name) {
    const struct share *share = is_export(region) ? share_of(region) : NULL;
    return share && share->name.id == name.id && share->name.piece == name.piece;
}

static struct region *find(struct share_name name) {
    EACH_REGION(region) if (is_named(region, name)) return region;
    return NULL;
}

int export_descriptor(void *shareable, uint64_t handle, int type, uint64_t flags) {
    struct region *region = region_of_handle(handle);
    if (!region && is_token(handle)) return RESULT_INVALID_VALUE;
    int result =
        cuda.cuMemExportToShareableHandle(shareable, region ? region->handle : handle, type, flags);
    if (result) return region_leave_shared(region, result);
    bool is_ours = region && region->kind == REGION_MAPPED && have_table();
    uint64_t id = !is_ours ? 0 : region->shared ? share_of(region)->name.id : new_share_id();
    if (!id) {
        self.has_unlisted = true;
        return region_leave_shared(region, 0);
    }
    if (!region->shared) begin_share(region, (struct share_name){id, 0});
    share_of(region)->as_fabric |= type == HANDLE_AS_FABRIC;
    share_of(region)->given++;
    if (type != HANDLE_AS_DESCRIPTOR || !descriptor_mark(*(int *)shareable, id))
        return region_leave_shared(region, 0);
    return region_leave(region), 0;
}

/* Of the pieces that `owner` has claimed, how many lie below that one. */
static uint32_t number_of_piece(const struct region *piece, const void *owner) {
    uint32_t number = 0;
    EACH_REGION(other) number += other->claim == owner && other->address < piece->address;
    return number;
}

int export_legacy(struct legacy_handle *handle, uint64_t address) {
    struct legacy_name name = {LEGACY_MAGIC, .owner = (uint32_t)sys(SYS_getpid)};
    regions_claim_range(address, 1, &name);
    EACH_REGION(piece) {
        if (piece->claim != &name || piece->kind != REGION_BACKED ||
            !piece->properties.handle_types || !handle || !have_table())
            continue;
        if (!name.id) name.id = piece->shared ? share_of(piece)->name.id : new_share_id();
        if (!name.id) break;
        if (!piece->shared)
            begin_share(piece, (struct share_name){name.id, number_of_piece(piece, &name)});
        name.length = piece->whole_length;
        name.pieces++;
    }
    EACH_REGION(piece) if (piece->claim == &name) region_leave(piece);
    if (!name.id) return cuda.cuIpcGetMemHandle(handle, address);
    *handle = (struct legacy_handle){0};
    memcpy(handle, &name, sizeof name);
    return 0;
}

/* An importer that is absent may have a placeholder for any of them. */
static bool is_wanted(const struct share *share) {
    EACH_LINK(link) {
        if (share->holds[link - links]) return true;
        if (share->given && link->state == LINK_OPEN && link->absent) return true;
    }
    return share->ready >= 0 || self.withdrawn ||
           (share->given && descriptor_exists(share->name.id));
}

bool exports_may_release(const struct region *region) { return !is_wanted(share_of(region)); }

/* We count the hold and then look at `withdrawn`, and the service thread does the opposite. So at
 * least one sees the other. */
enum reply exports_hold(const struct link *link, struct message *message) {
    struct region *region = find(message->name);
    if (!region) return REPLY_NO;
    if (!claim_try(&region->claim, region)) return REPLY_NOT_YET;
    struct share *share = share_of(region);
    _Atomic uint8_t *holds = &share->holds[link - links];
    enum reply reply = is_named(region, message->name) && *holds < UINT8_MAX ? REPLY_YES : REPLY_NO;
    if (reply == REPLY_YES) ++*holds;
    if (reply == REPLY_YES && self.withdrawn) {
        --*holds;
        reply = REPLY_NOT_YET;
    }
    if (reply == REPLY_YES) share->claimed += message->flags;
    message->length = region->length;
    region_leave(region);
    return reply;
}

static int export_anew(const struct region *region, int *descriptor) {
    struct thread_setting before;
    cuda_enter(NULL, &before);
    int result =
        cuda.cuMemExportToShareableHandle(descriptor, region->handle, HANDLE_AS_DESCRIPTOR, 0);
    cuda_leave(&before);
    if (result) return *descriptor = -1, result;
    sys(SYS_fcntl, *descriptor, F_SETFD, FD_CLOEXEC);
    if (share_of(region)->given) descriptor_mark(*descriptor, share_of(region)->name.id);
    return 0;
}

enum reply exports_new_descriptor(struct share_name name, int *descriptor) {
    struct region *region = find(name);
    if (!region) return REPLY_NO;
    claim_wait(&self.offering, region);
    *descriptor = (int)sys(SYS_fcntl, share_of(region)->ready, F_DUPFD_CLOEXEC, 0);
    self.offering = NULL;
    if (*descriptor >= 0) return REPLY_YES;
    if (!gate_try_enter()) return REPLY_NOT_YET;
    enum reply reply = REPLY_NOT_YET;
    if (claim_try(&region->claim, region)) {
        reply = is_named(region, name) && !export_anew(region, descriptor) ? REPLY_YES : REPLY_NO;
        region_leave(region);
    }
    gate_leave();
    return reply;
}

void exports_let_go(const struct link *link, struct share_name name) {
    struct region *region = find(name);
    if (region && share_of(region)->holds[link - links]) share_of(region)->holds[link - links]--;
}

void exports_let_go_of_all(const struct link *link) {
    EACH_EXPORT(region) share_of(region)->holds[link - links] = 0;
}

void exports_collect(void) {
    EACH_REGION(region) {
        if (region->kind != REGION_LENT || !gate_try_enter()) continue;
        if (claim_try(&region->claim, region)) {
            struct thread_setting before;
            cuda_enter(NULL, &before);
            if (region->kind == REGION_LENT) region_release(region);
            else region_leave(region);
            cuda_leave(&before);
        }
        gate_leave();
    }
}

struct export_facts exports_describe(bool with_unclaimed) {
    struct export_facts facts = {.by_descriptor = self.has_unlisted};
    EACH_EXPORT(region) {
        const struct share *share = share_of(region);
        facts.bytes += region->length;
        facts.count++;
        facts.as_fabric |= share->as_fabric;
        facts.by_descriptor |= share->given > 0;
        if (!with_unclaimed || share->given <= share->claimed || self.withdrawn ||
            descriptor_exists(share->name.id))
            continue;
        facts.unclaimed = true;
        facts.unclaimed_on_host |= region->properties.location.type != LOCATION_DEVICE;
    }
    return facts;
}

bool exports_are_held_by(const struct link *link) {
    EACH_EXPORT(region) if (share_of(region)->holds[link - links]) return true;
    return false;
}

bool exports_have_open_descriptors(void) {
    EACH_EXPORT(region) {
        if (share_of(region)->given && descriptor_exists(share_of(region)->name.id)) return true;
    }
    return false;
}

static void set_ready(struct share *share, int descriptor) {
    claim_wait(&self.offering, share);
    int before = share->ready;
    share->ready = descriptor;
    self.offering = NULL;
    if (before >= 0) sys(SYS_close, before);
}

void exports_withdraw(void) {
    self.withdrawn = true;
    exports_end_offer();
}

/* No claims are needed: what is offered cannot be freed, and no other thread is past the gate. */
int exports_offer(void) {
    int failure = 0, descriptor;
    EACH_EXPORT(region) {
        if (share_of(region)->ready >= 0 || share_of(region)->as_fabric) continue;
        if (!failure && !(failure = export_anew(region, &descriptor)))
            set_ready(share_of(region), descriptor);
    }
    self.withdrawn = false;
    return failure;
}

void exports_end_offer(void) { EACH_EXPORT(region) set_ready(share_of(region), -1); }

void exports_forget(void) {
    EACH_EXPORT(region) if (share_of(region)->ready >= 0) sys(SYS_close, share_of(region)->ready);
    unmap(self.shares, MAX_REGIONS * sizeof(struct share));
    memset(&self, 0, sizeof self);
}
