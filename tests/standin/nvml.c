/* The few NVML calls that ckptscope makes. A GPU's handle is its number plus one. */
#include "standin.h"

int nvmlInit_v2(void) { return getenv("STANDIN_DIR") && !fault("no-nvml") ? 0 : 9; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = world_number("gpus", 1), 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *gpu) { return *gpu = index + 1, 0; }

static int give(char *into, unsigned room, const char *text) {
    return snprintf(into, room, "%s", text) < (int)room ? 0 : 7;
}

int nvmlSystemGetDriverVersion(char *into, unsigned room) {
    char text[512];
    return give(into, room, *read_world("version", false, text) ? text : "580.142");
}

int nvmlDeviceGetName(size_t gpu, char *text, unsigned room) {
    return give(text, room, gpu > 1 && fault("mixed-gpus") ? GPU_NAME " II" : GPU_NAME);
}

int nvmlDeviceGetUUID(size_t gpu, char *text, unsigned room) {
    return snprintf(text, room, GPU_UUID, 0x100 - (unsigned)gpu) < (int)room ? 0 : 7;
}

int nvmlDeviceGetMemoryInfo(size_t gpu, uint64_t memory[3]) {
    memory[0] = fault("alone") ? world_number("capacity", 0) : TOTAL_MEMORY;
    memory[1] = free_on(gpu - 1);
    memory[2] = memory[0] - memory[1];
    return 0;
}

/* The file "used" holds one process, in place of the tenants: its pid, then its bytes. */
int nvmlDeviceGetComputeRunningProcesses_v3(size_t gpu, unsigned *count, struct tenant *found) {
    char text[512];
    *count = sscanf(read_world("used", false, text), "%lu %lu", &found->pid, &found->bytes) == 2;
    *count = *count ? gpu == 1 : tenants(gpu - 1, found);
    for (unsigned i = 0; i < *count && fault("host-pids"); i++) found[i].pid += 1 << 22;
    return 0;
}

/* It has no link, unless a test asks for a badly set-up machine. */
static int if_badly_set_up(unsigned *into, unsigned value) {
    return fault("bad-setup") ? *into = value, 0 : 3;
}

#define SETTING(name, value)                              \
    int nvmlDeviceGet##name(size_t gpu, unsigned *into) { \
        return !gpu || if_badly_set_up(into, value);      \
    }
SETTING(MaxPcieLinkGeneration, 4)
SETTING(GpuMaxPcieLinkGeneration, 5)
SETTING(CurrPcieLinkWidth, 8)
SETTING(MaxPcieLinkWidth, 16)
SETTING(MigMode, 1)

int nvmlDeviceGetPersistenceMode(size_t gpu, unsigned *into) {
    return fault("no-persistence") ? *into = 0, 0 : !gpu || if_badly_set_up(into, 0);
}

int nvmlDeviceGetMinorNumber(size_t gpu, unsigned *into) { return *into = 39 + gpu, 0; }
