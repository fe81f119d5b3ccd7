/* Memory that is imported from another process. Only its effects are here, and not its contents:
 * the kernel module counts it, and the process can be checkpointed and then never restored. */
#include "gpu.h"

#define IMPORT_BYTES (4 * MIB)

static unsigned by_descriptor, by_legacy_handle;

static int publish(void) {
    int file = open_in_world("imported", true, O_WRONLY | O_CREAT | O_TRUNC);
    dprintf(file, "%zu", (by_descriptor + by_legacy_handle) * IMPORT_BYTES);
    close(file);
    return OK;
}

void reset_imports(void) { by_descriptor = by_legacy_handle = 0; }

int result_of_restoring_imports(void) {
    return by_descriptor ? NOT_SUPPORTED_CALL : by_legacy_handle ? INVALID : OK;
}

STUB(cuMemImportFromShareableHandle, uint64_t *handle) {
    return by_descriptor++, publish(), create_physical(handle, IMPORT_BYTES);
}

STUB(cuIpcOpenMemHandle_v2, char **base) {
    return by_legacy_handle++, publish(), allocate(base, IMPORT_BYTES);
}

STUB(cuIpcCloseMemHandle, void) { return by_legacy_handle--, publish(); }
