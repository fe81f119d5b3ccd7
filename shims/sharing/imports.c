#include "sharing/imports.h"

#include <string.h>

#include "base/layout.h"
#include "base/text.h"
#include "direct/contexts.h"
#include "direct/hooks.h"
#include "direct/mappings.h"
#include "sharing/descriptors.h"
#include "sharing/exports.h"

enum { HANDLE_AS_FABRIC = 8, INVALID_CONTEXT = 201, INVALID_HANDLE = 400 };

/* With a descriptor of the program's own, an import can do without its owner, as a stranger. */
#define HOLD_PATIENCE_NS (10 * SECOND)

/* One for each region, by its number. It counts while that is imported or strange. */
static struct import {
    _Atomic(struct link *) link; /* NULL for a stranger, and once it is lost */
    struct share_name name;
    bool is_due; /* to be imported anew */
    bool is_multicast, is_fabric;
    /* Of the first piece of a legacy import. */
    unsigned opens;
    int device;
} imports[MAX_REGIONS];

static struct {
    claim opening;            /* one legacy handle is opened or closed at a time */
    atomic_int drivers_opens; /* of legacy handles that the driver made */
    atomic_bool has_unlisted; /* strangers for which there was no region */
} self;

static struct import *import_of(const struct region *region) {
    return imports + (region - regions_begin());
}

#define EACH_IMPORT(r) EACH_REGION(r) if (r->kind == REGION_IMPORTED)

static void add_stranger(uint64_t handle, bool is_multicast, bool is_fabric) {
    struct region *region = region_new(REGION_STRANGE);
    if (!region) {
        self.has_unlisted = true;
        return;
    }
    *import_of(region) = (struct import){.is_multicast = is_multicast, .is_fabric = is_fabric};
    region->handle = handle;
    region_leave(region);
}

void import_note_multicast(uint64_t handle) { add_stranger(handle, true, false); }

/* The owner's memory may be away. Then this waits, as the owner's own calls do. */
static enum reply ask_until_ready(struct link *link, struct message question, uint64_t *length,
                                  int *descriptor, uint64_t patience_ns) {
    for (uint64_t began = now_ns(), ns = 50 * MICROSECOND;; ns = smaller(2 * ns, 5 * MILLISECOND)) {
        struct message message = question;
        enum reply reply = link_ask(link, &message, descriptor, patience_ns);
        if (length) *length = message.length;
        if (reply != REPLY_NOT_YET || now_ns() - began > patience_ns) return reply;
        nap(ns);
    }
}

static void let_go(struct link *link, struct share_name name) {
    link_tell(link, (struct message){.what = TELL_LET_GO, .name = name});
    link_put(link);
}

/* Has the owner keep the memory for us, and returns the link to it, or NULL. */
static struct link *hold(uint32_t owner, struct share_name name, bool has_descriptor,
                         uint64_t *length) {
    struct message question = {.what = ASK_HOLD, .flags = has_descriptor, .name = name};
    for (int tries = 2; tries--;) { /* an owner that leaves hangs up on those who hold nothing */
        struct link *link = link_to_owner(owner);
        if (!link) break;
        enum reply reply = ask_until_ready(link, question, length, NULL,
                                           has_descriptor ? HOLD_PATIENCE_NS : FOREVER);
        if (reply == REPLY_YES) return link;
        if (reply == REPLY_SILENT)
            link_tell(link, (struct message){.what = TELL_LET_GO, .name = name});
        link_put(link);
        if (reply != REPLY_GONE) break;
    }
    return NULL;
}

static int import_and_close(uint64_t *handle, int descriptor) {
    int result = cuda.cuMemImportFromShareableHandle(handle, (void *)(intptr_t)descriptor,
                                                     HANDLE_AS_DESCRIPTOR);
    sys(SYS_close, descriptor);
    return result;
}

/* Imports what we hold, from `descriptor` or with -1 from a new one, and gives a claimed region. A
 * failure ends the hold. */
static int import_held(struct link *link, struct share_name name, uint64_t length, int descriptor,
                       struct region **made) {
    struct message question = {.what = ASK_DESCRIPTOR, .name = name};
    uint64_t handle;
    int result = RESULT_INVALID_VALUE;
    if (descriptor >= 0)
        result = cuda.cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)descriptor,
                                                     HANDLE_AS_DESCRIPTOR);
    else if (ask_until_ready(link, question, NULL, &descriptor, FOREVER) == REPLY_YES)
        result = import_and_close(&handle, descriptor);
    struct region *region = result ? NULL : region_new(REGION_IMPORTED);
    if (!region) {
        if (!result) cuda.cuMemRelease(handle);
        let_go(link, name);
        return result ? result : RESULT_OUT_OF_MEMORY;
    }
    *import_of(region) = (struct import){.link = link, .name = name};
    region->handle = handle;
    region->length = length;
    region->properties = (struct allocation_properties){0};
    cuda.cuMemGetAllocationPropertiesFromHandle(&region->properties, handle);
    region->shared = true;
    *made = region;
    return 0;
}

int import_descriptor(uint64_t *handle, void *shareable, int type) {
    int descriptor = (int)(intptr_t)shareable, result;
    bool can_follow = handle && type == HANDLE_AS_DESCRIPTOR;
    struct mark mark = can_follow ? descriptor_read_mark(descriptor) : (struct mark){0};
    struct share_name name = {mark.id, 0};
    struct region *region;
    uint64_t length;
    struct link *link = mark.owner ? hold(mark.owner, name, true, &length) : NULL;
    if (link) {
        result = import_held(link, name, length, mark.is_placeholder ? -1 : descriptor, &region);
        if (!result) *handle = region_token(region), region_leave(region);
    } else if (mark.is_placeholder) {
        result = RESULT_INVALID_VALUE;
    } else if (!(result = cuda.cuMemImportFromShareableHandle(handle, shareable, type))) {
        add_stranger(*handle, false, type == HANDLE_AS_FABRIC);
    }
    return result;
}

void import_end(const struct region *region) {
    struct link *link = atomic_exchange(&import_of(region)->link, NULL);
    if (link) let_go(link, import_of(region)->name);
}

/* The first piece of a legacy import: by its address, or else by its name and our device. */
static struct region *find_opened(uint64_t address, uint64_t id, int device) {
    EACH_IMPORT(region) {
        const struct import *import = import_of(region);
        if (region->whole_address && import->opens &&
            (address ? region->whole_address == address
                     : import->name.id == id && import->device == device))
            return region;
    }
    return NULL;
}

static int grant_access(uint64_t base, uint64_t length, int device) {
    struct access_right rights[MAX_DEVICES];
    uint32_t devices = backed_peers_of(device) | 1u << device;
    size_t count = 0;
    for (int each = 0; each < MAX_DEVICES; each++)
        if (devices >> each & 1)
            rights[count++] = (struct access_right){{LOCATION_DEVICE, each}, ACCESS_READ_WRITE};
    return hook_cuMemSetAccess(base, length, rights, count);
}

/* Maps the owner's pieces end to end. Each lasts as long as its mapping. */
static int open_pieces(const struct legacy_name *whole, uint64_t base, int device) {
    struct region *first = NULL, *region;
    uint64_t mapped = 0, length;
    int result = 0;
    for (struct share_name name = {whole->id, 0}; !result && name.piece < whole->pieces;
         name.piece++) {
        struct link *link = hold(whole->owner, name, false, &length);
        if ((result = link ? import_held(link, name, length, -1, &region) : INVALID_HANDLE)) break;
        uint64_t token = region_token(region);
        region->whole_length = whole->length;
        region->whole_address = base;
        region_leave(region);
        first = first ? first : region;
        bool fits = length <= whole->length - mapped;
        if (!(result = fits ? hook_cuMemMap(base + mapped, length, 0, token, 0) : INVALID_HANDLE))
            mapped += length;
        hook_cuMemRelease(token);
    }
    if (!result) result = first ? grant_access(base, mapped, device) : INVALID_HANDLE;
    if (result && mapped) hook_cuMemUnmap(base, mapped);
    if (!result) import_of(first)->device = device, import_of(first)->opens = 1;
    return result;
}

static int open_named(uint64_t *address, const struct legacy_name *name) {
    uint64_t base;
    int device, result = cuda.cuCtxGetDevice(&device);
    if (result) return result;
    if (name->owner == (uint32_t)sys(SYS_getpid)) return INVALID_CONTEXT; /* as the driver has it */
    if (device >= MAX_DEVICES) return RESULT_NOT_SUPPORTED;
    struct region *opened = find_opened(0, name->id, device);
    if (opened) return import_of(opened)->opens++, *address = opened->whole_address, 0;
    if ((result = cuda.cuMemAddressReserve(&base, name->length, CHUNK_BYTES, 0, 0))) return result;
    if ((result = open_pieces(name, base, device))) cuda.cuMemAddressFree(base, name->length);
    else *address = base;
    return result;
}

int import_legacy(uint64_t *address, struct legacy_handle handle, unsigned flags,
                  int (*real)(uint64_t *, struct legacy_handle, unsigned)) {
    struct legacy_name name;
    int result;
    memcpy(&name, &handle, sizeof name);
    if (name.magic != LEGACY_MAGIC) {
        if (!(result = real(address, handle, flags))) self.drivers_opens++;
        return result;
    }
    if (!address) return RESULT_INVALID_VALUE;
    claim_wait(&self.opening, &name);
    result = open_named(address, &name);
    self.opening = NULL;
    return result;
}

static int close_opened(struct region *first) {
    uint64_t base = first->whole_address, length = first->whole_length;
    if (import_of(first)->opens > 1) return import_of(first)->opens--, 0;
    struct context *context = context_current();
    if (context) await_kernels(context);
    else cuda.cuCtxSynchronize();
    int result = hook_cuMemUnmap(base, length);
    if (!result) cuda.cuMemAddressFree(base, length);
    return result;
}

int import_close_legacy(uint64_t address) {
    claim_wait(&self.opening, &address);
    struct region *first = address ? find_opened(address, 0, 0) : NULL;
    int result = first ? close_opened(first) : cuda.cuIpcCloseMemHandle(address);
    if (!first && !result) self.drivers_opens--;
    self.opening = NULL;
    return result;
}

struct import_facts imports_describe(void) {
    struct import_facts facts = {.strangers = self.drivers_opens > 0 || self.has_unlisted};
    EACH_REGION(region) {
        const struct import *import = import_of(region);
        const struct link *link = import->link;
        if (region->kind == REGION_STRANGE) {
            facts.multicast |= import->is_multicast;
            facts.fabric |= import->is_fabric;
            facts.strangers |= !import->is_multicast;
        } else if (region->kind == REGION_IMPORTED && region->shared) {
            *(link ? &facts.bytes : &facts.lost_bytes) += region->length;
            facts.fixed |= link && region->fixed;
            if (link && link->state != LINK_OPEN) facts.dead_owner = link->pid;
        }
    }
    return facts;
}

bool imports_exist_from(const struct link *link) {
    EACH_IMPORT(region) if (import_of(region)->link == link) return true;
    return false;
}

static bool is_among(const struct region *region, const struct link *link, unsigned kinds) {
    bool on_host = region->properties.location.type != LOCATION_DEVICE;
    return import_of(region)->link == link && kinds & (on_host ? ON_THE_HOST : ON_GPUS);
}

static int give_up(struct region *region) {
    import_of(region)->is_due = true;
    return mappings_give_up(region);
}

int imports_give_up(const struct link *link, unsigned kinds) {
    struct thread_setting before;
    int result = 0;
    cuda_enter(NULL, &before);
    EACH_IMPORT(region) if (!result && is_among(region, link, kinds)) result = give_up(region);
    cuda_leave(&before);
    return result;
}

void imports_outdate(const struct link *link, unsigned kinds) {
    EACH_IMPORT(region) import_of(region)->is_due |= is_among(region, link, kinds);
}

static void tell_of_loss(uint32_t owner) {
    static uint32_t last;
    char buffer[256];
    struct text line = TEXT(buffer);
    if (owner == last) return;
    put(&line, "ckptscope: process ");
    put_number(&line, last = owner);
    put(&line,
        " ended while it was suspended. The GPU memory that it shared with this process is "
        "lost, and any use of it will fail.\n");
    sys(SYS_write, 2, buffer, line.length);
}

static int renew(struct region *region) {
    struct import *import = import_of(region);
    struct link *link = import->link;
    struct message question = {.what = ASK_DESCRIPTOR, .name = import->name};
    int descriptor;
    uint64_t handle;
    enum reply reply = link_ask(link, &question, &descriptor, PEER_PATIENCE_NS);
    if (reply != REPLY_GONE && descriptor < 0) return RESULT_NOT_READY;
    int result = give_up(region);
    if (result) return sys(SYS_close, descriptor), result;
    if (reply == REPLY_GONE) {
        tell_of_loss(link->pid);
        import_end(region);
    } else {
        if ((result = import_and_close(&handle, descriptor))) return result;
        region->handle = handle;
        if ((result = mappings_renew(region))) return result;
    }
    import->is_due = false;
    return 0;
}

int imports_renew(uint32_t *awaited) {
    struct thread_setting before;
    int result = 0;
    cuda_enter(NULL, &before);
    EACH_IMPORT(region) {
        if (result || !import_of(region)->is_due) continue;
        *awaited = import_of(region)->link->pid;
        result = renew(region);
    }
    cuda_leave(&before);
    return result;
}

void imports_forget(void) { memset(&self, 0, sizeof self); }
