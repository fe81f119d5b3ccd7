/* GPU memory, which is shared anonymous memory. The virtual-memory API maps it a second time. */
#include <sys/mman.h>

#include "gpu.h"

#define GRANULE (2 * MIB)
enum { MAX_PINNED = 256, POISON = 0xdb, READ_WRITE = 3, FIRST_HANDLE = 0x1000 };

static struct physical physicals[MAX_ALLOCATIONS];

static struct mapping {
    char *base;
    size_t length;
    struct physical *of;
    long serial;
    uint8_t access[MAX_DEVICES + 1]; /* the last is the host's */
} mappings[MAX_ALLOCATIONS];

static struct allocation pinned[MAX_PINNED], reserved[MAX_ALLOCATIONS];
struct allocation allocations[MAX_ALLOCATIONS];

void reset_memory(void) {
    memset(allocations, 0, sizeof allocations);
    memset(physicals, 0, sizeof physicals);
    memset(mappings, 0, sizeof mappings);
    memset(pinned, 0, sizeof pinned);
    memset(reserved, 0, sizeof reserved);
}

int allocate(char **base, size_t length) {
    if (length > free_memory()) return OUT_OF_MEMORY;
    EACH(a, allocations) {
        if (a->base) continue;
        *base = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (*base == MAP_FAILED) break;
        *a = (struct allocation){*base, length};
        rm_alloc(0x40);
        return OK;
    }
    return OUT_OF_MEMORY;
}

static int deallocate(char *base) {
    EACH(a, allocations) {
        if (!base || a->base != base) continue;
        note_free(base);
        munmap(base, a->length);
        a->base = NULL;
        rm_free();
        return OK;
    }
    return INVALID;
}

STUB(cuMemAlloc_v2, char **base, size_t length) {
    CALL;
    return allocate(base, length);
}

STUB(cuMemFree_v2, char *base) {
    CALL;
    return deallocate(base);
}

STUB(cuMemFreeAsync, char *base, __attribute__((unused)) void *stream) {
    CALL;
    return deallocate(base);
}

STUB(cuMemFreeAsync_ptsz, char *base, __attribute__((unused)) void *stream) {
    CALL;
    return deallocate(base);
}

STUB(cuMemGetInfo_v2, size_t *free, size_t *total) {
    return *free = free_memory(), *total = total_memory(), OK;
}

STUB(cuMemGetAllocationGranularity, size_t *granularity) { return *granularity = GRANULE, OK; }

STUB(cuMemAddressReserve, char **base, size_t length) {
    CALL;
    char *room = mmap(NULL, length + GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return OUT_OF_MEMORY;
    *base = room + -(uintptr_t)room % GRANULE;
    munmap(room, *base - room);
    munmap(*base + length, room + GRANULE - *base);
    EACH(r, reserved) if (!r->base) return *r = (struct allocation){*base, length}, OK;
    return OK;
}

STUB(cuMemAddressFree, char *base, size_t length) {
    EACH(r, reserved) if (r->base == base) r->base = NULL;
    return munmap(base, length) ? INVALID : OK;
}

static struct physical *physical_of(uint64_t handle) {
    handle -= FIRST_HANDLE;
    return handle < MAX_ALLOCATIONS && physicals[handle].handles ? &physicals[handle] : NULL;
}

static struct mapping *mapping_at(const char *address) {
    EACH(m, mappings) if (m->base && (size_t)(address - m->base) < m->length) return m;
    return NULL;
}

struct physical *physical_at(uint64_t handle) { return physical_of(handle); }

long look_up(const void *address) {
    struct mapping *mapping = mapping_at(address);
    if (mapping) return mapping->serial;
    EACH(r, reserved) if (r->base && (size_t)((char *)address - r->base) < r->length) return -1;
    return 0;
}

static void free_if_unused(struct physical *physical) {
    if (physical->handles || physical->mappings) return;
    if (!end_import(physical->base)) deallocate(physical->base);
    physical->base = NULL;
    publish_holdings(true);
}

/* Handles are used in turn, so that a refill gives new ones. */
uint64_t add_physical(char *base, size_t length, const struct properties *properties) {
    static unsigned next;
    while (physicals[next = (next + 1) % MAX_ALLOCATIONS].base) continue;
    physicals[next] = (struct physical){base, length, 1, 0, *properties};
    return FIRST_HANDLE + next;
}

/* One of the GPUs must have been given access, or the host. */
static void protect(const struct mapping *mapping) {
    int rights = 0;
    EACH(access, mapping->access) rights |= *access;
    mprotect(mapping->base, mapping->length, rights);
}

void rehome(char *base, size_t length, int file) {
    int flags = MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0), moving = MREMAP_MAYMOVE | MREMAP_FIXED;
    char *copy = mmap(NULL, length, PROT_READ | PROT_WRITE, flags, file, 0);
    mempcpy(copy, base, length);
    if (mremap(copy, length, length, moving, base) != base) abort();
    EACH(m, mappings) {
        if (!m->base || m->of->base != base) continue;
        if (mremap(base, 0, m->length, moving, m->base) != m->base) abort();
        protect(m);
    }
}

/* New memory is not zeros. */
int create_physical(uint64_t *handle, size_t length) {
    char *base;
    int result = length % GRANULE ? INVALID : allocate(&base, length);
    if (result) return result;
    *handle = add_physical(memset(base, POISON, length), length, &(struct properties){0});
    publish_holdings(true);
    return OK;
}

STUB(cuMemCreate, uint64_t *handle, size_t length, const struct properties *properties) {
    CALL;
    int result = create_physical(handle, length);
    if (!result) physical_of(*handle)->properties = *properties;
    return result;
}

STUB(cuMemRelease, uint64_t handle) {
    CALL;
    struct physical *physical = physical_of(handle);
    if (!physical) return INVALID;
    physical->handles--;
    free_if_unused(physical);
    return OK;
}

STUB(cuMemMap, char *base, size_t length, size_t offset, uint64_t handle) {
    static long last_serial;
    hold("hold-map"); /* part of the way through an allocation */
    CALL;
    struct physical *physical = physical_of(handle);
    if (!physical || offset || length > physical->length || mapping_at(base)) return INVALID;
    EACH(m, mappings) {
        if (m->base) continue;
        if (mremap(physical->base, 0, length, MREMAP_MAYMOVE | MREMAP_FIXED, base) != base) abort();
        mprotect(base, length, PROT_NONE);
        *m = (struct mapping){base, length, physical, ++last_serial, {0}};
        physical->mappings++;
        return OK;
    }
    return OUT_OF_MEMORY;
}

STUB(cuMemUnmap, char *base, size_t length) {
    CALL;
    if (!mapping_at(base)) return INVALID;
    mmap(base, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    EACH(m, mappings) {
        if (!m->base || (size_t)(m->base - base) >= length) continue;
        m->base = NULL;
        m->of->mappings--;
        free_if_unused(m->of);
    }
    return OK;
}

static int accessor(const int *location) {
    return *location == ON_DEVICE ? location[1] : MAX_DEVICES;
}

STUB(cuMemSetAccess, char *base, size_t length, const int (*rights)[3], size_t count) {
    CALL;
    EACH(m, mappings) {
        if (!m->base || (size_t)(m->base - base) >= length) continue;
        for (size_t i = 0; i < count; i++) m->access[accessor(rights[i])] = rights[i][2];
        protect(m);
    }
    return mapping_at(base) ? OK : INVALID;
}

/* These two pass the lock, as the real ones do. They know only mapped memory. */
STUB(cuPointerGetAttribute, unsigned *value, int attribute, char *address) {
    enum { MEMORY_TYPE = 2, SYNC_MEMOPS = 6, IS_LEGACY_IPC_CAPABLE = 10, HANDLE_TYPES = 14 };
    struct mapping *mapping = mapping_at(address);
    if (!mapping) return INVALID;
    if (attribute == MEMORY_TYPE) *value = 2;
    else if (attribute == HANDLE_TYPES) *value = mapping->of->properties.handle_types;
    else if (attribute == SYNC_MEMOPS || attribute == IS_LEGACY_IPC_CAPABLE) *value = 0;
    else return INVALID;
    return OK;
}

STUB(cuPointerGetAttributes, unsigned count, const int *attributes, unsigned **values,
     char *address) {
    while (count--)
        if (do_cuPointerGetAttribute(values[count], attributes[count], address)) *values[count] = 0;
    return OK;
}

/* Of mapped memory, it describes the one mapping. */
STUB(cuMemGetAddressRange_v2, char **base, size_t *length, char *address) {
    struct mapping *mapping = mapping_at(address);
    struct allocation found = {0};
    if (mapping) found = (struct allocation){mapping->base, mapping->length};
    EACH(a, allocations) if (a->base && (size_t)(address - a->base) < a->length) found = *a;
    if (base && found.base) *base = found.base;
    if (length && found.base) *length = found.length;
    return found.base ? OK : 500;
}

STUB(cuMemGetAccess, uint64_t *flags, const int *location, char *address) {
    CALL;
    struct mapping *mapping = mapping_at(address);
    return mapping ? *flags = mapping->access[accessor(location)], OK : INVALID;
}

STUB(cuMemRetainAllocationHandle, uint64_t *handle, char *address) {
    CALL;
    struct mapping *mapping = mapping_at(address);
    if (!mapping) return INVALID;
    mapping->of->handles++;
    return *handle = FIRST_HANDLE + (mapping->of - physicals), OK;
}

STUB(cuMemGetAllocationPropertiesFromHandle, struct properties *properties, uint64_t handle) {
    return physical_of(handle) ? *properties = physical_of(handle)->properties, OK : INVALID;
}

STUB(cuMulticastBindMem, UNUSED uint64_t group, UNUSED size_t at, uint64_t handle) {
    return physical_of(handle) ? OK : INVALID;
}
STUB(cuMulticastBindAddr, void) { return OK; }
STUB(cuMemGetHandleForAddressRange, void) {
    CALL;
    return OK;
}
STUB(cuPointerSetAttribute, UNUSED void *value, UNUSED int attribute, char *address) {
    return mapping_at(address) ? NOT_SUPPORTED_CALL : OK;
}

bool is_pinned(const void *start, size_t length) {
    EACH(p, pinned) {
        size_t offset = (const char *)start - p->base;
        if (p->base && offset < p->length && length <= p->length - offset) return true;
    }
    return false;
}

STUB(cuMemHostRegister_v2, char *base, size_t length) {
    CALL;
    if (is_pinned(base, 1) || is_pinned(base + length - 1, 1)) return 712;
    EACH(p, pinned) if (!p->base) return *p = (struct allocation){base, length}, OK;
    return OUT_OF_MEMORY;
}

STUB(cuMemHostUnregister, char *base) {
    EACH(p, pinned) if (p->base == base) return p->base = NULL, OK;
    return INVALID;
}

STUB(cuMemHostGetDevicePointer_v2, char **visible, char *base) {
    CALL;
    return is_pinned(*visible = base, 1) ? OK : INVALID;
}

/* Not in the real driver: pinned ranges and events that nobody gave back, and unfinished work. */
int standin_leftovers(void) {
    int count = work_or_events_exist();
    EACH(p, pinned) count += p->base != NULL;
    return count;
}

/* Not in the real driver: how many allocations of the virtual-memory API exist, imports included.
 */
int standin_physicals(void) {
    int count = 0;
    EACH(physical, physicals) count += physical->base != NULL;
    return count;
}
