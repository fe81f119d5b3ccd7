/* The module of notebooks/counter.ptx. Its "compiled" form is the world's file "cubin". */
#include <pthread.h>

#include "counter.h"
#include "gpu.h"

enum { ROOM = 64 << 10, COUNTER_AT = ROOM / 2 + 256 };

static char cubin[ROOM / 2], *loaded;
static const char kernels[] = "increment spin";

STUB(cuLinkCreate_v2, void) { return OK; }
STUB(cuLinkAddData_v2, void) { return OK; }

STUB(cuLinkComplete, void *link, void **compiled, size_t *length) {
    (void)link;
    int fd = open_in_world("cubin", false, O_RDONLY);
    ssize_t got = pread(fd, cubin, sizeof cubin, 0);
    close(fd);
    *compiled = cubin;
    *length = got;
    return got > 0 ? OK : INVALID;
}

const char *load_counter(void) {
    if (allocate(&loaded, ROOM)) return NULL;
    mempcpy(loaded, cubin, sizeof cubin);
    *(int *)(loaded + COUNTER_AT) = 100;
    return kernels;
}

STUB(cuModuleGetGlobal_v2, char **address) { return *address = loaded + COUNTER_AT, OK; }

static void *end_spin(void *duration_ns) {
    usleep((uintptr_t)duration_ns / 1000);
    close(open_in_world("faults", true, O_WRONLY | O_TRUNC));
    return NULL;
}

bool launch_counter(const char *kernel, uint64_t **args) {
    if (kernel == kernels) ++*(int *)(loaded + COUNTER_AT);
    else if (kernel == strstr(kernels, "spin")) {
        pthread_t thread;
        int fd = open_in_world("faults", true, O_WRONLY | O_CREAT);
        dprintf(fd, "long-kernel");
        close(fd);
        pthread_create(&thread, NULL, end_spin, (void *)*args[0]);
        pthread_detach(thread);
    } else return false;
    return true;
}
