/* Memory that is shared between processes. What is exported moves into a file of the world's,
 * "memory.KEY". Each exported descriptor is another open of nvidiactl, as the real ones are, with
 * the key for its position.
 *
 * As with the real driver, a checkpoint of the owner silently ends the sharing, and a process that
 * holds an import, or host memory that it has exported, can be checkpointed and never restored. */
#include <pthread.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "gpu.h"

enum { AS_DESCRIPTOR = 1, AS_FABRIC = 8, INVALID_HANDLE = 400, MULTICAST_OBJECT = 0x5c000fd0 };
#define FIRST_KEY (1ull << 36)

struct legacy_handle {
    uint64_t key, pid, unused[6];
};

static struct shared {
    char *base;
    size_t length;
    uint64_t key;
    bool is_legacy, on_host;
} exports[MAX_ALLOCATIONS], imports[MAX_ALLOCATIONS];

static char *multicast; /* the latest such object */
static bool has_lost_host_memory;

static uint32_t object_of(const struct shared *import) { return 0x5c001000 + (import - imports); }

static char *path_of(uint64_t key, char path[static 1024]) {
    snprintf(path, 1024, "%s/memory.%lu", getenv("STANDIN_DIR"), key);
    return path;
}

/* The kernel module counts only GPU memory. */
static int publish(void) {
    char text[32];
    size_t total = 0;
    EACH(i, imports) total += i->base && !i->on_host ? i->length : 0;
    int file = open_in_world("imported", true, O_WRONLY | O_CREAT);
    if (pwrite(file, text, sprintf(text, "%20zu", total), 0) < 0) abort();
    return close(file), OK;
}

void reset_sharing(void) {
    memset(exports, 0, sizeof exports);
    memset(imports, 0, sizeof imports);
}

/* The file holds the memory, and then its properties. */
static uint64_t export(char *base, size_t length, const struct properties *properties) {
    char path[1024];
    uint64_t key;
    EACH(e, exports) if (e->base == base) return e->key;
    if (getrandom(&key, sizeof key, 0) < 0) abort();
    key = FIRST_KEY + key % FIRST_KEY;
    int file = open(path_of(key, path), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (pwrite(file, properties, sizeof *properties, length) < 0) abort();
    rehome(base, length, file);
    close(file);
    struct shared made = {base, length, key, false, properties->location_type != ON_DEVICE};
    EACH(e, exports) if (!e->base) return *e = made, key;
    abort();
}

/* A descriptor keeps the memory alive, and has a lock to show it. */
static void end_export(struct shared *export) {
    char path[1024];
    struct flock lock = {.l_type = F_WRLCK, .l_start = export->key, .l_len = 1};
    int device = open_in_world("nvidiactl", false, O_RDWR);
    if (!fcntl(device, F_OFD_GETLK, &lock) && lock.l_type == F_UNLCK)
        unlink(path_of(export->key, path));
    close(device);
    export->base = NULL;
}

void note_free(char *base) {
    EACH(e, exports) if (e->base == base) end_export(e);
    if (base == multicast) rm_share(FREE_SHARED, MULTICAST_OBJECT), multicast = NULL;
}

void end_exports(void) {
    EACH(e, exports) {
        if (!e->base) continue;
        has_lost_host_memory |= e->on_host;
        rehome(e->base, e->length, -1);
        end_export(e);
    }
}

static struct shared *import(uint64_t key, bool is_legacy, struct properties *properties) {
    char path[1024];
    struct stat status;
    int file = open(path_of(key, path), O_RDWR | O_CLOEXEC);
    if (file < 0 || fstat(file, &status)) return NULL;
    size_t length = status.st_size - sizeof *properties;
    if (pread(file, properties, sizeof *properties, length) < 0) abort();
    char *base = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    EACH(i, imports) {
        if (i->base) continue;
        *i = (struct shared){base, length, key, is_legacy, properties->location_type != ON_DEVICE};
        rm_share(is_legacy ? IMPORT_LEGACY : IMPORT_DESCRIPTOR, object_of(i));
        return publish(), i;
    }
    abort();
}

bool end_import(char *base) {
    EACH(i, imports) {
        if (!base || i->base != base) continue;
        rm_share(FREE_SHARED, object_of(i));
        munmap(base, i->length);
        i->base = NULL;
        return publish(), true;
    }
    return false;
}

int result_of_restoring_imports(void) {
    EACH(i, imports) if (i->base) return i->is_legacy ? INVALID : NOT_SUPPORTED_CALL;
    return has_lost_host_memory ? UNKNOWN_ERROR : OK;
}

STUB(cuMemExportToShareableHandle, int *descriptor, uint64_t handle, int type) {
    CALL;
    struct physical *physical = physical_at(handle);
    if (!physical || !(physical->properties.handle_types & type)) return INVALID;
    EACH(i, imports) if (i->base == physical->base) return INVALID;
    uint64_t key = export(physical->base, physical->length, &physical->properties);
    if (type == AS_FABRIC) return memcpy(descriptor, &key, sizeof key), OK;
    if ((*descriptor = open_in_world("nvidiactl", false, O_RDWR)) < 0) return OS_ERROR;
    rm_share(EXPORT_DESCRIPTOR, 0);
    lseek(*descriptor, key, SEEK_SET);
    fcntl(*descriptor, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = key, .l_len = 1});
    return OK;
}

STUB(cuMemImportFromShareableHandle, uint64_t *handle, void *shareable, int type) {
    CALL;
    struct properties properties;
    uint64_t key = type == AS_FABRIC ? *(uint64_t *)shareable
                                     : (uint64_t)lseek((int)(intptr_t)shareable, 0, SEEK_CUR);
    struct shared *found = import(key, false, &properties);
    if (!found) return INVALID;
    *handle = add_physical(found->base, found->length, &properties);
    return OK;
}

/* Only of what cuMemAlloc made. */
STUB(cuIpcGetMemHandle, struct legacy_handle *handle, char *address) {
    CALL;
    EACH(a, allocations) {
        if (!a->base || (size_t)(address - a->base) >= a->length) continue;
        uint64_t key = export(a->base, a->length, &(struct properties){.location_type = ON_DEVICE});
        rm_share(EXPORT_LEGACY, 0);
        return *handle = (struct legacy_handle){.key = key, getpid()}, OK;
    }
    return INVALID;
}

STUB(cuIpcOpenMemHandle_v2, char **base, struct legacy_handle handle) {
    CALL;
    if (handle.pid == (uint64_t)getpid()) return INVALID_CONTEXT;
    struct shared *found = import(handle.key, true, &(struct properties){0});
    return found ? *base = found->base, OK : INVALID_HANDLE;
}

STUB(cuIpcOpenMemHandle, char **base, struct legacy_handle handle) {
    return do_cuIpcOpenMemHandle_v2(base, handle);
}

STUB(cuIpcCloseMemHandle, char *base) {
    CALL;
    return end_import(base) ? OK : INVALID;
}

STUB(cuMulticastCreate, uint64_t *handle) {
    CALL;
    int result = create_physical(handle, 2 * MIB);
    if (!result) multicast = physical_at(*handle)->base, rm_share(MAKE_MULTICAST, MULTICAST_OBJECT);
    return result;
}

/* Not in the real driver: a kernel that counts itself in, and runs until all the ranks have, as a
 * collective's does. */
static struct {
    pthread_mutex_t mutex;
    _Atomic uint64_t *count;
    uint64_t target;
} meeting = {.mutex = PTHREAD_MUTEX_INITIALIZER};

STUB(cuLaunchMeeting, _Atomic uint64_t *count, uint64_t target) {
    CALL;
    pthread_mutex_lock(&meeting.mutex);
    ++*(meeting.count = count);
    meeting.target = target;
    return pthread_mutex_unlock(&meeting.mutex);
}

bool standin_awaits_ranks(void) {
    pthread_mutex_lock(&meeting.mutex);
    if (meeting.count && *meeting.count >= meeting.target) meeting.count = NULL;
    bool waits = meeting.count;
    pthread_mutex_unlock(&meeting.mutex);
    return waits;
}
