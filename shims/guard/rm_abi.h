/* The few calls to the resource manager (RM) that the guard makes, or that sharing/ watches. Their
 * layouts are the same in every driver that has a table in nvheaders/data, as a test checks. */
#pragma once
#include <stdint.h>

enum { RM_MAGIC = 'F', RM_MAX_GPUS = 32 };
#define RM_NO_GPU 0xffffffffu

enum {
    NV_ESC_RM_FREE = 0x29,
    NV_ESC_RM_CONTROL = 0x2a,
    NV_ESC_RM_ALLOC = 0x2b,
    NV_ESC_RM_DUP_OBJECT = 0x34,
    NV_ESC_RM_SHARE = 0x35,
    NV_ESC_CARD_INFO = 200,
    NV_ESC_REGISTER_FD = 201,
};

enum { NV01_ROOT_CLIENT = 0x41, NV01_DEVICE_0 = 0x80, NV20_SUBDEVICE_0 = 0x2080 };
enum { NV_MEMORY_FABRIC_IMPORT_V2 = 0xf9, NV_MEMORY_MULTICAST_FABRIC = 0xfd };

enum {
    NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS = 0x201,
    NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2 = 0x205,
    NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECTS_TO_FD = 0x3d0b,
    NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECTS_FROM_FD = 0x3d0c,
    NV2080_CTRL_CMD_GPU_GET_GID_INFO = 0x2080014a,
    NV2080_CTRL_CMD_GPU_GET_PIDS = 0x2080018d,
    NV2080_CTRL_CMD_GPU_GET_PID_INFO = 0x2080018e,
    NV2080_CTRL_CMD_FB_GET_INFO = 0x20801301,
    NV2080_CTRL_CMD_FB_GET_INFO_V2 = 0x20801303,
};

struct rm_free {
    uint32_t root, parent, object, status;
};

struct rm_control {
    uint32_t client, object, cmd, flags;
    void *params;
    uint32_t size, status;
};

struct rm_alloc {
    uint32_t root, parent, object, class;
    void *params, *rights;
    uint32_t size, flags, status;
};

struct rm_dup {
    uint32_t client, parent, object, from_client, from_object, flags, status;
};

struct rm_import {
    uint32_t fd, parent, objects[128];
    uint8_t types[128];
    uint16_t count, first;
};

struct rm_card {
    uint8_t valid;
    uint32_t pci[3], gpu_id;
    uint16_t interrupt_line;
    uint64_t apertures[4];
    uint32_t minor;
    char name[10];
};

struct rm_id_info {
    uint32_t gpu_id, flags, device_instance, subdevice_instance, sli_status, board_id, gpu_instance;
    int32_t numa_node; /* -1, unless the GPU's memory is a NUMA node of the host */
};

enum { VA_MODE_MULTIPLE = 2 }; /* as libcuda asks; the device then gets no address space */
struct rm_device {
    uint32_t device_instance, client_share, target_client, target_device, flags;
    uint64_t va_size, va_start, va_limit;
    uint32_t va_mode;
};

enum { GID_BINARY = 2 };
struct rm_gid {
    uint32_t index, flags, length;
    uint8_t data[256];
};

enum { FB_HEAP_SIZE = 9, FB_HEAP_FREE = 22 }; /* both are given in KiB */
struct rm_fb_item {
    uint32_t index, data;
};

struct rm_fb_info {
    uint32_t count;
    struct rm_fb_item *items;
};

/* This one moves: its list has had this length only since a release of 580. */
struct rm_fb_info_v2 {
    uint32_t count;
    struct rm_fb_item items[128];
};

enum { PIDS_BY_CLASS = 0 };
struct rm_pids {
    uint32_t id_type, id, count, pids[950];
};

struct rm_pid_item {
    uint32_t pid, index, result;
    uint64_t private_bytes, shared_owned_bytes, shared_duped_bytes, protected_bytes[3];
    uint32_t mig_instances[2];
};

struct rm_pid_info {
    uint32_t count;
    struct rm_pid_item items[200];
};
