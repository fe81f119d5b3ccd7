/* Checkpoint and restore as the driver does them: one populated map, and 2 MiB memcpy calls
 * through two bounce buffers. mempcpy plays the DMA, since the shim does not replace it. */
#include <errno.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "gpu.h"

#define CHUNK (2 * MIB)
enum { PAGE = 4096, GAP = 3 * PAGE, MARK = 0x5a };

static _Alignas(PAGE) char bounce[2][CHUNK];
static char *staging, *second;
static size_t staging_length;
static bool ruined;
unsigned current_gpu;

static size_t padded(size_t length) { return (length + PAGE - 1) / PAGE * PAGE + GAP; }

static size_t footprint(void) {
    size_t total = 0;
    for (struct allocation *a = allocations; a < allocations + MAX_ALLOCATIONS; a++)
        if (a->base) total += padded(a->length);
    return has_had_context() || total > padded(CONTEXT_BYTES) ? total : 0;
}

void publish_holdings(bool on_gpu) {
    char text[64];
    int length = snprintf(text, sizeof text, "%u %20zu", current_gpu, on_gpu ? footprint() : 0);
    int file = open_in_world("tenant", true, O_WRONLY | O_CREAT);
    if (pwrite(file, text, length, 0) != length) abort();
    close(file);
}

static char *map(size_t length) {
    return mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE,
                -1, 0);
}

static bool all_zero(const char *bytes, size_t length) {
    return !bytes[0] && !memcmp(bytes, bytes + 1, length - 1);
}

static void midway(bool out) {
    uint64_t one = 1;
    int event = eventfd(0, 0); /* an 8-byte write that is not the reply */
    if (write(event, &one, sizeof one) != sizeof one) abort();
    close(event);
    hold(out ? "hold-checkpoint" : "hold-restore");
    if (fault(out ? "die-checkpoint" : "die-restore")) raise(SIGKILL);
}

static int transfer(bool out) {
    char *at = staging;
    unsigned chunks = 0;
    for (struct allocation *a = allocations; a < allocations + MAX_ALLOCATIONS; a++) {
        if (!a->base) continue;
        for (size_t done = 0, step; done < a->length; done += step) {
            char *buffer = bounce[chunks % 2];
            step = a->length - done < CHUNK ? a->length - done : CHUNK;
            if (out) mempcpy(buffer, a->base + done, step);
            errno = EILSEQ;
            if (out) memcpy(at + done, buffer, step);
            else memcpy(buffer, at + done, step);
            if (errno != EILSEQ) return BROKEN_PROMISE;
            if (!out) mempcpy(a->base + done, buffer, step);
            if (++chunks == 2) midway(out);
        }
        at += padded(a->length);
        if (out) at[-1] = MARK; /* a write that no hook sees */
        else if (at[-1] != MARK || !all_zero(at - GAP, GAP - 1)) return BROKEN_PROMISE;
    }
    return OK;
}

int checkpoint(void) {
    spoil_streams();
    await_calls();
    end_exports();
    /* Without a context there is nothing to save. With custom storage, we cannot see it go. */
    if (!footprint() || fault("no-staging")) {
        staging = NULL;
        close_devices();
        return OK;
    }
    staging_length = footprint() + 1344; /* not a multiple of the page size */
    errno = EILSEQ;
    staging = fault("plain-map") ? mmap(NULL, staging_length, PROT_READ | PROT_WRITE,
                                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                                 : map(staging_length);
    if (staging == MAP_FAILED) return OUT_OF_MEMORY;
    if (!all_zero(staging, staging_length)) return BROKEN_PROMISE;
    if (fault("second-map")) {
        second = map(4 * MIB);
        memset(second, MARK, 4 * MIB);
    }
    rm_alloc(0x3e);
    int result = fault("fail-checkpoint") ? OS_ERROR : transfer(true);
    if (result) {
        munmap(staging, staging_length);
        return result;
    }
    for (struct allocation *a = allocations; a < allocations + MAX_ALLOCATIONS; a++) {
        if (!a->base) continue;
        madvise(a->base, a->length, MADV_REMOVE);
        rm_free();
    }
    close_devices();
    return OK;
}

int restore(unsigned gpu) {
    if (ruined || fault("fail-restore")) return OS_ERROR;
    if (result_of_restoring_imports()) return ruined = true, result_of_restoring_imports();
    hold("hold-allocation");
    if ((ruined = footprint() > free_on(gpu))) return OUT_OF_MEMORY;
    current_gpu = gpu;
    publish_holdings(true);
    open_devices();
    if (!staging) return OK;
    for (struct allocation *a = allocations; a < allocations + MAX_ALLOCATIONS; a++)
        if (a->base) rm_alloc(0x40);
    int result = transfer(false);
    if (second &&
        (second[0] != MARK || memcmp(second, second + 1, 4 * MIB - 1) || munmap(second, 4 * MIB)))
        result = BROKEN_PROMISE;
    second = NULL;
    if (fault("flip-a-bit"))
        for (struct allocation *a = allocations; a < allocations + MAX_ALLOCATIONS; a++)
            if (a->base) a->base[a->length - 1] ^= 1;
    errno = EILSEQ;
    if (munmap(staging, staging_length) || errno != EILSEQ) result = BROKEN_PROMISE;
    rm_control();
    return result;
}
