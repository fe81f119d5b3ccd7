#include "sharing/watch.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/ioctl.h>

#include "base/sys.h"
#include "guard/rm_abi.h"

/* Beyond this many, some are forgotten. Those that are listed refuse the checkpoint already. */
enum { MAX_OBJECTS = 4096 };

static struct {
    atomic_bool has_exported_descriptor, has_exported_legacy;
    atomic_size_t count;
    struct object {
        _Atomic uint32_t handle; /* 0: this entry is free */
        _Atomic uint32_t client, parent;
        atomic_bool is_import;
    } objects[MAX_OBJECTS];
} self;

#define EACH_OBJECT(o) for (struct object *o = self.objects; o < self.objects + self.count; o++)

static void add(uint32_t client, uint32_t parent, uint32_t handle, bool is_import) {
    for (size_t i = 0; handle && i < MAX_OBJECTS; i++) {
        struct object *object = &self.objects[i];
        if (!atomic_compare_exchange_strong(&object->handle, &(uint32_t){0}, handle)) continue;
        object->parent = parent;
        object->is_import = is_import;
        object->client = client;
        for (size_t count = self.count; count <= i;)
            if (atomic_compare_exchange_weak(&self.count, &count, i + 1)) break;
        return;
    }
}

static void note_free(const struct rm_free *call) {
    EACH_OBJECT(object) {
        bool ends = call->object == object->handle || call->object == object->parent ||
                    call->object == call->root;
        if (!ends || object->client != call->root) continue;
        object->client = 0;
        object->handle = 0;
    }
}

static void note_control(const struct rm_control *call) {
    const struct rm_import *import = call->params;
    if (call->cmd == NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECTS_TO_FD)
        self.has_exported_descriptor = true;
    if (call->cmd != NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECTS_FROM_FD || call->size != sizeof *import)
        return;
    for (size_t i = 0; i < smaller(import->count, COUNT(import->objects)); i++)
        add(call->client, import->parent, import->objects[i], true);
}

void watch_ioctl(unsigned long request, const void *arg) {
    const struct rm_control *control = arg;
    const struct rm_alloc *alloc = arg;
    const struct rm_free *free = arg;
    const struct rm_dup *dup = arg;
    unsigned number = _IOC_NR(request), size = _IOC_SIZE(request);
    if (_IOC_TYPE(request) != RM_MAGIC) return;
    if (number == NV_ESC_RM_SHARE) self.has_exported_legacy = true;
    if (number == NV_ESC_RM_CONTROL && size == sizeof *control && !control->status)
        note_control(control);
    if (number == NV_ESC_RM_FREE && size == sizeof *free && !free->status) note_free(free);
    if (number == NV_ESC_RM_DUP_OBJECT && size == sizeof *dup && !dup->status &&
        dup->client != dup->from_client)
        add(dup->client, dup->parent, dup->object, true);
    if (number == NV_ESC_RM_ALLOC && size == sizeof *alloc && !alloc->status &&
        (alloc->class == NV_MEMORY_MULTICAST_FABRIC || alloc->class == NV_MEMORY_FABRIC_IMPORT_V2))
        add(alloc->root, alloc->parent, alloc->object, false);
}

struct watched watch_describe(void) {
    struct watched found = {self.has_exported_descriptor, self.has_exported_legacy, false, false};
    EACH_OBJECT(object) {
        if (object->client)
            *(object->is_import ? &found.imports : &found.multicast_or_fabric) = true;
    }
    return found;
}

void watch_forget(void) {
    memset(self.objects, 0, self.count * sizeof *self.objects);
    self.has_exported_descriptor = self.has_exported_legacy = false;
    self.count = 0;
}
