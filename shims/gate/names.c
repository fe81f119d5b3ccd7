#include "gate/names.h"

#include <string.h>

#include "base/sys.h"

/* clang-format off */
/* These take no GPU address, so they are left to the driver's own lock. A name stands for its
 * versions too. */
static const char *const harmless[] = {
    /* The library and its devices. */
    "cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString", "cuGetExportTable",
    "cuGetProcAddress", "cuDeviceGet", "cuDeviceGetAttribute", "cuDeviceGetCount",
    "cuDeviceGetName", "cuDeviceGetPCIBusId", "cuDeviceGetUuid", "cuDeviceTotalMem",
    /* The thread's own settings, which the runtime asks for around every call. */
    "cuCtxGetCurrent", "cuCtxSetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuCtxGetDevice",
    "cuCtxGetId", "cuDevicePrimaryCtxGetState", "cuThreadExchangeStreamCaptureMode",
    /* Waits for work. They can be long, and a lock need not wait for them in turn. */
    "cuCtxSynchronize", "cuStreamSynchronize", "cuStreamQuery", "cuEventSynchronize",
    "cuEventQuery",
    /* New memory. Its hooks claim it until it is whole. */
    "cuMemAlloc", "cuMemCreate",
    /* A program may checkpoint itself. */
    "cuCheckpointProcessGetRestoreThreadId", "cuCheckpointProcessGetState",
    "cuCheckpointProcessLock", "cuCheckpointProcessCheckpoint", "cuCheckpointProcessRestore",
    "cuCheckpointProcessUnlock",
    /* These two are not stubs. One hands a table to the EGL library; the other always fails. */
    "cuEGLApiInit", "cuMemGetAttribute",
};

/* Prefixes, from the API of CUDA 13.2. */
static const char *const families[] = {
    "cuArray", "cuCoredump", "cuCtx", "cuDestroyExternal", "cuDev", "cuDriver", "cuEGL", "cuEvent",
    "cuExternal", "cuFlush", "cuFunc", "cuGL", "cuGraph", "cuGreenCtx", "cuImportExternal",
    "cuIpcClose", "cuIpcGetEvent", "cuIpcOpen", "cuKernel", "cuLaunch", "cuLibrary", "cuLink",
    "cuLogs", "cuMemAddress", "cuMemAdvise", "cuMemAlloc", "cuMemBatchDecompress", "cuMemDiscard",
    "cuMemFree", "cuMemGetAccess", "cuMemGetAddressRange", "cuMemGetAllocationGranularity",
    "cuMemGetDefaultMemPool", "cuMemGetInfo", "cuMemGetMemPool", "cuMemHost", "cuMemImport",
    "cuMemMapArray", "cuMemPool", "cuMemPrefetch", "cuMemRange", "cuMemSetMemPool", "cuMemcpy",
    "cuMemset", "cuMipmapped", "cuModule", "cuMulticastAddDevice", "cuMulticastCreate",
    "cuMulticastGetGranularity", "cuMulticastUnbind", "cuOccupancy", "cuParam", "cuPointerGet",
    "cuProfiler", "cuSignalExternal", "cuStream", "cuSurf", "cuTensorMap", "cuTex", "cuUserObject",
    "cuVDPAU", "cuWaitExternal",
};
/* clang-format on */

bool must_wait(const char *name) {
    if (strncmp(name, "cu", 2) || name[2] < 'A' || name[2] > 'Z') return false;
    size_t length = strcspn(name, "_");
    for (size_t i = 0; i < COUNT(harmless); i++)
        if (!strncmp(name, harmless[i], length) && !harmless[i][length]) return false;
    return true;
}

bool shares_nothing(const char *name) {
    for (size_t i = 0; i < COUNT(families); i++)
        if (!strncmp(name, families[i], strlen(families[i]))) return true;
    return false;
}
