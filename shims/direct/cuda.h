/* The public driver API, as far as the direct path uses it. Handles are plain pointers, GPU
 * addresses are numbers, and every function returns a CUresult. */
#pragma once
#include "base/library.h"
#include "base/sys.h"

enum { MAX_DEVICES = 32 };
enum { LOCATION_DEVICE = 1, ALLOCATION_PINNED = 1, ACCESS_READ_WRITE = 3 };
enum { HANDLE_AS_DESCRIPTOR = 1 };

/* What cuIpcGetMemHandle gives, and cuIpcOpenMemHandle takes by value. */
struct legacy_handle {
    char bytes[64];
};

struct location {
    int type, device;
};

struct allocation_properties {
    int type, handle_types;
    struct location location;
    void *windows_only;
    uint8_t compression, rdma_capable;
    uint16_t usage;
    uint8_t reserved[4];
};

struct access_right {
    struct location location;
    int flags;
};

/* clang-format off */
#define CUDA_CALLED(X)                                                                             \
    X(cuCtxGetCurrent, void **)                                                                    \
    X(cuCtxSetCurrent, void *)                                                                     \
    X(cuCtxGetDevice, int *)                                                                       \
    X(cuCtxGetFlags, unsigned *)                                                                   \
    X(cuCtxGetId, void *, uint64_t *)                                                              \
    X(cuCtxSynchronize, void)                                                                      \
    X(cuDeviceGetAttribute, int *, int, int)                                                       \
    X(cuDeviceGetCount, int *)                                                                     \
    X(cuDeviceGetUuid, uint8_t *, int)                                                             \
    X(cuDevicePrimaryCtxGetState, int, unsigned *, int *)                                          \
    X(cuDevicePrimaryCtxRetain, void **, int)                                                      \
    X(cuEventCreate, void **, unsigned)                                                            \
    X(cuEventDestroy_v2, void *)                                                                   \
    X(cuEventQuery, void *)                                                                        \
    X(cuEventRecord, void *, void *)                                                               \
    X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,          \
      unsigned, void *, void **, void **)                                                          \
    X(cuMemAddressFree, uint64_t, size_t)                                                          \
    X(cuMemAddressReserve, uint64_t *, size_t, size_t, uint64_t, uint64_t)                         \
    X(cuMemcpyDtoDAsync_v2, uint64_t, uint64_t, size_t, void *)                                    \
    X(cuMemcpyDtoHAsync_v2, void *, uint64_t, size_t, void *)                                      \
    X(cuMemcpyHtoDAsync_v2, uint64_t, const void *, size_t, void *)                                \
    X(cuMemGetAccess, uint64_t *, const struct location *, uint64_t)                               \
    X(cuMemGetAllocationGranularity, size_t *, const struct allocation_properties *, int)          \
    X(cuMemGetInfo_v2, size_t *, size_t *)                                                         \
    X(cuMemHostGetDevicePointer_v2, uint64_t *, const void *, unsigned)                            \
    X(cuMemHostRegister_v2, void *, size_t, unsigned)                                              \
    X(cuMemHostUnregister, void *)                                                                 \
    X(cuMemsetD32Async, uint64_t, unsigned, size_t, void *)                                        \
    X(cuModuleGetFunction, void **, void *, const char *)                                          \
    X(cuModuleLoadData, void **, const void *)                                                     \
    X(cuModuleUnload, void *)                                                                      \
    X(cuStreamCreate, void **, unsigned)                                                           \
    X(cuStreamDestroy_v2, void *)                                                                  \
    X(cuStreamQuery, void *)                                                                       \
    X(cuStreamSynchronize, void *)                                                                 \
    X(cuThreadExchangeStreamCaptureMode, int *)

/* The program's calls of these reach `hook_NAME`. All must be there, and be stubs that we know. */
#define CUDA_HOOKED(X)                                                                             \
    X(cuMemAlloc_v2, uint64_t *, size_t)                                                           \
    X(cuMemFree_v2, uint64_t)                                                                      \
    X(cuMemFreeAsync, uint64_t, void *)                                                            \
    X(cuMemFreeAsync_ptsz, uint64_t, void *)                                                       \
    X(cuMemGetAddressRange_v2, uint64_t *, size_t *, uint64_t)                                     \
    X(cuMemCreate, uint64_t *, size_t, const struct allocation_properties *, uint64_t)             \
    X(cuMemRelease, uint64_t)                                                                      \
    X(cuMemMap, uint64_t, size_t, size_t, uint64_t, uint64_t)                                      \
    X(cuMemSetAccess, uint64_t, size_t, const struct access_right *, size_t)                       \
    X(cuMemUnmap, uint64_t, size_t)                                                                \
    X(cuMemRetainAllocationHandle, uint64_t *, uint64_t)                                           \
    X(cuMemGetAllocationPropertiesFromHandle, struct allocation_properties *, uint64_t)            \
    X(cuMemExportToShareableHandle, void *, uint64_t, int, uint64_t)                               \
    X(cuMemGetHandleForAddressRange, void *, uint64_t, size_t, int, uint64_t)                      \
    X(cuMulticastBindMem, uint64_t, size_t, uint64_t, size_t, size_t, uint64_t)                    \
    X(cuMulticastBindAddr, uint64_t, size_t, uint64_t, size_t, uint64_t)                           \
    X(cuPointerSetAttribute, const void *, int, uint64_t)                                          \
    X(cuPointerGetAttribute, void *, int, uint64_t)                                                \
    X(cuPointerGetAttributes, unsigned, int *, void **, uint64_t)                                  \
    X(cuIpcGetMemHandle, struct legacy_handle *, uint64_t)                                         \
    X(cuIpcOpenMemHandle, uint64_t *, struct legacy_handle, unsigned)                              \
    X(cuIpcOpenMemHandle_v2, uint64_t *, struct legacy_handle, unsigned)                           \
    X(cuIpcCloseMemHandle, uint64_t)                                                               \
    X(cuMemImportFromShareableHandle, uint64_t *, void *, int)                                     \
    X(cuMulticastCreate, uint64_t *, const void *)                                                 \
    X(cuCtxEnablePeerAccess, void *, unsigned)                                                     \
    X(cuCtxDestroy, void *)                                                                        \
    X(cuCtxDestroy_v2, void *)                                                                     \
    X(cuCtxDetach, void *)                                                                         \
    X(cuDevicePrimaryCtxRelease, int)                                                              \
    X(cuDevicePrimaryCtxRelease_v2, int)                                                           \
    X(cuDevicePrimaryCtxReset, int)                                                                \
    X(cuDevicePrimaryCtxReset_v2, int)

/* Older drivers lack these. */
#define CUDA_CALLED_IF_THERE(X) X(cuStreamGetGreenCtx, void *, void **) X(cuCtxSetFlags, unsigned)
#define CUDA_HOOKED_IF_THERE(X)                                                                    \
    X(cuGreenCtxDestroy, void *)                                                                   \
    X(cuMulticastBindMem_v2, uint64_t, int, size_t, uint64_t, size_t, size_t, uint64_t)            \
    X(cuMulticastBindAddr_v2, uint64_t, int, size_t, uint64_t, size_t, uint64_t)

/* The driver's own functions: a call through this never reaches a hook. */
extern struct cuda {
#define X(name, ...) int (*name)(__VA_ARGS__);
    CUDA_CALLED(X) CUDA_HOOKED(X) CUDA_CALLED_IF_THERE(X) CUDA_HOOKED_IF_THERE(X)
#undef X
} cuda;

#define X(name, ...) int hook_##name(__VA_ARGS__);
CUDA_HOOKED(X) CUDA_HOOKED_IF_THERE(X)
#undef X

/* Installs all the hooks, behind the gate, or none. Returns NULL, or why not. */
const char *cuda_hook(const struct library *libcuda, uint64_t (*vet_argument)(uint64_t));
/* clang-format on */

/* False if something else, such as a profiler, has taken one of them over since. */
bool cuda_is_hooked(void);

/* What this thread had before it began to make calls of our own. */
struct thread_setting {
    void *context;
    int capture_mode;
};

/* Makes `context` current, and exempts this thread from the program's graph captures, during which
 * our calls would fail. Call `cuda_leave` whatever this returns. */
int cuda_enter(void *context, struct thread_setting *before);
void cuda_leave(const struct thread_setting *before);
