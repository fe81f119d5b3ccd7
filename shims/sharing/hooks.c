/* The calls by which a program shares memory. If the thread that answers cannot start, no link is
 * made, and every import is a stranger's. */
#include "direct/peers.h"
#include "sharing/answering.h"
#include "sharing/exports.h"
#include "sharing/imports.h"

int hook_cuMemExportToShareableHandle(void *shareable, uint64_t handle, int type, uint64_t flags) {
    answering_start();
    return export_descriptor(shareable, handle, type, flags);
}

int hook_cuIpcGetMemHandle(struct legacy_handle *handle, uint64_t address) {
    return answering_start() ? export_legacy(handle, address)
                             : cuda.cuIpcGetMemHandle(handle, address);
}

int hook_cuMemImportFromShareableHandle(uint64_t *handle, void *shareable, int type) {
    answering_start();
    return import_descriptor(handle, shareable, type);
}

int hook_cuIpcOpenMemHandle(uint64_t *address, struct legacy_handle handle, unsigned flags) {
    answering_start();
    return import_legacy(address, handle, flags, cuda.cuIpcOpenMemHandle);
}

int hook_cuIpcOpenMemHandle_v2(uint64_t *address, struct legacy_handle handle, unsigned flags) {
    answering_start();
    return import_legacy(address, handle, flags, cuda.cuIpcOpenMemHandle_v2);
}

int hook_cuIpcCloseMemHandle(uint64_t address) { return import_close_legacy(address); }

int hook_cuMulticastCreate(uint64_t *handle, const void *properties) {
    int result = cuda.cuMulticastCreate(handle, properties);
    if (!result) import_note_multicast(*handle);
    return result;
}

bool peers_let_go(struct region *region) {
    if (region->kind != REGION_IMPORTED) return exports_may_release(region);
    import_end(region);
    return true;
}
