/* The driver API that the workloads use, and ioctls shaped like the real ones. */
#include <errno.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "counter.h"
#include "gpu.h"
#include "protocol.h"

#define ESCAPE(number, size) _IOC(_IOC_READ | _IOC_WRITE, 'F', number, size)

volatile int state;
static int control_fd = -1, uvm_fd = -1;
static pid_t owner;

struct nvos54 {
    uint32_t client, object, cmd, flags;
    void *params;
    uint32_t size, status;
};

void rm_control(void) {
    uint32_t params[ATTACHED_IDS_SIZE / 4 + 1] = {0};
    struct nvos54 arg = {0xc1d00001, 0xc1d00001, 0x201, 0, params, ATTACHED_IDS_SIZE, 0};
    ioctl(control_fd, ESCAPE(0x2a, sizeof arg), &arg);
}

void rm_alloc(uint32_t class) {
    _Alignas(1024) uint32_t params[256] = {0x5eed};
    struct {
        uint32_t root, parent, object, class;
        void *params, *rights;
        uint32_t size, flags, status, padding;
    } arg = {0xc1d00001, 0xc1d00001, 0x5c000001, class, params, NULL, 0, 0, 0, 0};
    ioctl(control_fd, ESCAPE(0x2b, sizeof arg), &arg);
}

void rm_free(void) {
    uint32_t arg[4] = {0xc1d00001, 0xc1d00001, 0x5c000001};
    _Alignas(1024) uint64_t uvm_free[128] = {0x200000000, 2 * MIB};
    ioctl(control_fd, ESCAPE(0x29, sizeof arg), arg);
    ioctl(uvm_fd, 34, uvm_free);
}

/* The calls by which the real one shares. `object` is the handle that is made or freed. */
void rm_share(enum sharing_call call, uint32_t object) {
    enum { CLIENT = 0xc1d00001, DEVICE = 0x5c000002 };
    uint32_t params[532] = {0, DEVICE, object, [162] = 1};
    uint32_t words[12] = {CLIENT, DEVICE, object, call == MAKE_MULTICAST ? 0xfd : CLIENT + 1};
    bool exports = call == EXPORT_DESCRIPTOR;
    struct nvos54 control = {
        CLIENT, CLIENT, exports ? 0x3d0b : 0x3d0c, 0, params, exports ? 2128 : 652, 0};
    if (exports || call == IMPORT_DESCRIPTOR)
        ioctl(control_fd, ESCAPE(0x2a, sizeof control), &control);
    if (call == EXPORT_LEGACY) ioctl(control_fd, ESCAPE(0x35, 24), words);
    if (call == IMPORT_LEGACY) ioctl(control_fd, ESCAPE(0x34, 28), words);
    if (call == MAKE_MULTICAST) ioctl(control_fd, ESCAPE(0x2b, 48), words);
    if (call == FREE_SHARED) words[3] = 0, ioctl(control_fd, ESCAPE(0x29, 16), words);
}

/* As the real driver does, this holds one number with an eventfd and gives the other away. */
void close_devices(void) {
    int placeholder = eventfd(0, EFD_CLOEXEC);
    dup3(placeholder, uvm_fd, O_CLOEXEC);
    close(placeholder);
    close(control_fd);
}

void open_devices(void) {
    if (uvm_fd >= 0) close(uvm_fd);
    control_fd = open_in_world("nvidiactl", false, O_RDWR | O_CREAT);
    uvm_fd = open_in_world("nvidia-uvm", false, O_RDWR | O_CREAT);
    rm_alloc(0x41);
    rm_control();
}

void hold(const char *word) {
    if (!fault(word)) return;
    close(open_in_world("holding", true, O_WRONLY | O_CREAT));
    while (fault(word)) usleep(2000);
}

/* Not in the real driver, which does this much for cudaDriverGetVersion. */
void standin_start_service_only(void) {
    if (owner == getpid()) return;
    owner = getpid();
    state = RUNNING;
    reset_calls();
    reset_contexts();
    reset_memory();
    reset_sharing();
    start_service();
}

int cuInit(unsigned flags) {
    static pid_t initialised_in;
    char *context;
    if (flags || !getenv("STANDIN_DIR") || fault("no-device")) return 100;
    if (initialised_in == getpid()) return OK;
    initialised_in = getpid();
    standin_start_service_only();
    open_devices();
    return allocate(&context, CONTEXT_BYTES); /* it counts only once there is one */
}

STUB(cuMemAllocHost_v2, void **base, size_t length) { return (*base = malloc(length)) ? OK : 2; }
STUB(cuMemFreeHost, void *base) { return free(base), OK; }
int cuGetErrorName(int result, const char **name) {
    *name = result == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_OF_THE_STAND_IN";
    return OK;
}

STUB(cuMemcpyHtoD_v2, void *to, const void *from, size_t length) {
    CALL_ON(to);
    memcpy(to, from, length);
    return OK;
}

STUB(cuMemcpyDtoH_v2, void *to, const void *from, size_t length) {
    CALL_ON(from);
    memcpy(to, from, length);
    return OK;
}

STUB(cuMemcpy, void *to, const void *from, size_t length) {
    if (look_up(to) < 0 || look_up(from) < 0) abort(); /* the real one takes it for host memory */
    CALL_ON(from);
    memcpy(to, from, length);
    return OK;
}

STUB(cuStreamWriteValue32_v2, UNUSED void *stream, uint32_t *to, uint32_t value) {
    CALL_ON(to);
    return *to = value, OK;
}

STUB(cuGraphCreate, void) { return OK; }

/* As the real one, this never waits for the lock. */
STUB(cuGraphAddMemsetNode, UNUSED void *node, UNUSED void *graph, UNUSED void *after,
     UNUSED size_t count, char **parameters) {
    return look_up(*parameters) < 0 ? INVALID : OK;
}

/* Two functions of a later driver. The first takes the handle for a pointer, as libcuda does. The
 * second gives back all of its arguments, of every kind. */
STUB(cuLaterBindMem, UNUSED uint64_t group, uint64_t handle) {
    if (!physical_at(handle)) abort();
    return OK;
}

STUB(cuLaterEcho, uint64_t *to, uint64_t a, float x, uint64_t b, uint64_t c, uint64_t d, uint64_t e,
     uint64_t f, double y, uint64_t g, uint64_t h) {
    mempcpy(to, (uint64_t[]){a, x, b, c, d, e, f, y, g, h}, 10 * sizeof *to);
    return 77;
}

STUB(cuModuleLoadData, const void **module, const char *image) {
    if (*image != 0x7f && (*module = direct_module(image))) return fault("no-jit") ? 221 : OK;
    return (*module = *image == 0x7f ? load_counter() : image) ? OK : OUT_OF_MEMORY;
}

STUB(cuModuleUnload, void) { return OK; }

STUB(cuModuleGetFunction, const void **function, const char *module, const char *name) {
    if ((*function = direct_kernel(module, name))) return OK;
    return (*function = strstr(module, name)) ? OK : 500;
}

/* The direct path's kernels, the counter's, or else the one of experiments/measure/pattern.ptx. */
STUB(cuLaunchKernel, void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, void *stream, uint64_t **args, void **extra) {
    CALL;
    if (is_direct_kernel(function)) return queue_kernel(function, gx, gy, stream, (void **)args);
    if (!function || !(gx && gy && gz && bx && by && bz) || shared || stream || extra)
        return INVALID;
    if (launch_counter(function, args)) return OK;
    uint64_t *words = (uint64_t *)*args[0], *wrong = (uint64_t *)*args[3];
    for (uint64_t i = 0, count = *args[1], first = *args[2]; i < count; i++) {
        uint64_t value = (first + i * *args[4]) * 0x9e3779b97f4a7c15;
        value ^= value >> 32;
        if (wrong) *wrong += words[i] != value;
        else words[i] = value;
    }
    return OK;
}

/* Not in the real driver: calls that a test needs libcuda itself to make. */

int standin_ioctl(int uvm, unsigned long request, void *arg) {
    errno = EILSEQ;
    int result = ioctl(uvm ? uvm_fd : control_fd, request, arg);
    return result < 0 ? -errno : errno == EILSEQ ? result : BROKEN_PROMISE;
}

void standin_controls(long count) {
    while (count--) rm_control();
}
