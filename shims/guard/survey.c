/* The calls come in the order in which libcuda makes them when it counts the GPUs. We call libc's
 * `open` and `ioctl`, as libcuda does in the same phase, so whatever stands between libcuda and
 * the devices stands between us and them too. */
#include "guard/survey.h"

#include <errno.h>
#include <sys/ioctl.h>

#include "base/sys.h"
#include "base/text.h"

enum { DEVICE_HANDLE = 1, SUBDEVICE_HANDLE, MAX_TRIES = 8 };

struct session {
    struct survey *survey;
    int control_fd;
    uint32_t client, pid;
    struct neighbours *neighbours; /* NULL if they are not wanted */
};

/* Keeps the first failure only, and returns false. */
static bool fail(struct session *session, const char *what, const char *how, uint64_t number) {
    if (*session->survey->failure) return false;
    struct text out = TEXT(session->survey->failure);
    put(&out, what);
    put(&out, how);
    put_number(&out, number);
    return false;
}

/* `status` points into `arg`, or is NULL for an escape that has none. */
static bool escape(struct session *session, const char *name, int fd, unsigned number, void *arg,
                   size_t size, const uint32_t *status) {
    unsigned long request = _IOC(_IOC_READ | _IOC_WRITE, RM_MAGIC, number, size);
    for (int tries = 1; ioctl(fd, request, arg) < 0; tries++)
        if ((errno != EINTR && errno != EAGAIN) || tries == MAX_TRIES)
            return fail(session, name, " failed with errno ", (uint64_t)errno);
    return !status || !*status || fail(session, name, " failed with status ", *status);
}

static bool control(struct session *session, const char *name, uint32_t object, uint32_t cmd,
                    void *params, size_t size) {
    struct rm_control arg = {session->client, object, cmd, 0, params, (uint32_t)size, 0};
    return escape(session, name, session->control_fd, NV_ESC_RM_CONTROL, &arg, sizeof arg,
                  &arg.status);
}
#define CONTROL(session, object, cmd, params) \
    control(session, #cmd, object, cmd, &(params), sizeof(params))

/* Returns the new object's handle, or 0. RM knows the length of the parameters from the class. */
static uint32_t allocate(struct session *session, const char *name, uint32_t parent,
                         uint32_t handle, uint32_t class, const void *params, size_t size) {
    uint64_t padded[64] = {0}; /* in case a later driver reads more than we know of */
    struct rm_alloc arg = {session->client, parent, handle, class, .params = size ? padded : NULL};
    if (size) memcpy(padded, params, size);
    bool done =
        escape(session, name, session->control_fd, NV_ESC_RM_ALLOC, &arg, sizeof arg, &arg.status);
    return done ? arg.object : 0;
}

/* Frees a child of the client with all that is under it, or the client itself. */
static void release(struct session *session, uint32_t object) {
    struct rm_free arg = {session->client, session->client, object, 0};
    escape(session, "NV_ESC_RM_FREE", session->control_fd, NV_ESC_RM_FREE, &arg, sizeof arg,
           &arg.status);
}

static bool read_uuid(struct session *session, struct gpu *gpu) {
    struct rm_gid gid = {.flags = GID_BINARY};
    if (!CONTROL(session, SUBDEVICE_HANDLE, NV2080_CTRL_CMD_GPU_GET_GID_INFO, gid)) return false;
    memcpy(gpu->uuid, gid.data, UUID_SIZE);
    return gid.length == UUID_SIZE || fail(session, "a UUID", " has the length ", gid.length);
}

/* The first form of the call has never changed its layout, but is deprecated. */
static bool read_heap(struct session *session, struct gpu *gpu) {
    struct rm_fb_info_v2 second = {2, {{FB_HEAP_SIZE, 0}, {FB_HEAP_FREE, 0}}};
    struct rm_fb_info first = {second.count, second.items};
    char *failure = session->survey->failure;
    bool had_failed = *failure;
    if (!CONTROL(session, SUBDEVICE_HANDLE, NV2080_CTRL_CMD_FB_GET_INFO, first)) {
        if (!CONTROL(session, SUBDEVICE_HANDLE, NV2080_CTRL_CMD_FB_GET_INFO_V2, second))
            return false;
        if (!had_failed) *failure = 0;
    }
    gpu->total = second.items[0].data * KIB;
    gpu->free = second.items[1].data * KIB;
    return gpu->total || fail(session, "a GPU's own memory", " has the size ", 0);
}

/* A failure leaves both at 0. */
static void read_held(struct session *session, struct gpu *gpu) {
    struct rm_pid_info info = {1, {{.pid = session->pid}}};
    const struct rm_pid_item *item = info.items;
    if (!CONTROL(session, SUBDEVICE_HANDLE, NV2080_CTRL_CMD_GPU_GET_PID_INFO, info)) return;
    if (item->result) {
        fail(session, "NV2080_CTRL_CMD_GPU_GET_PID_INFO", " gave the result ", item->result);
        return;
    }
    gpu->held = item->private_bytes + item->shared_owned_bytes;
    gpu->imported = item->shared_duped_bytes;
}

static void add_neighbour(struct session *session, const struct rm_pid_item *item) {
    struct neighbours *all = session->neighbours;
    struct neighbour *found = all->each;
    uint64_t held = item->private_bytes + item->shared_owned_bytes;
    if (item->result || item->pid == session->pid || !(held || item->shared_duped_bytes)) return;
    while (found < all->each + all->count && found->pid != item->pid) found++;
    if (found == all->each + MAX_NEIGHBOURS) {
        fail(session, "the GPUs have more", " processes than ", MAX_NEIGHBOURS);
        return;
    }
    if (found == all->each + all->count)
        all->each[all->count++] = (struct neighbour){item->pid, 0, 0};
    found->held += held;
    found->imported += item->shared_duped_bytes;
}

static void read_neighbours(struct session *session) {
    struct rm_pids list = {.id_type = PIDS_BY_CLASS, .id = NV20_SUBDEVICE_0};
    if (!CONTROL(session, SUBDEVICE_HANDLE, NV2080_CTRL_CMD_GPU_GET_PIDS, list)) return;
    for (size_t at = 0, count = smaller(list.count, COUNT(list.pids)); at < count;) {
        struct rm_pid_info info = {0};
        while (at < count && info.count < COUNT(info.items))
            info.items[info.count++].pid = list.pids[at++];
        if (!CONTROL(session, SUBDEVICE_HANDLE, NV2080_CTRL_CMD_GPU_GET_PID_INFO, info)) return;
        for (unsigned i = 0; i < info.count; i++) add_neighbour(session, &info.items[i]);
    }
}

static bool read_gpu(struct session *session, uint32_t gpu_id, struct gpu *gpu) {
    struct rm_id_info id = {.gpu_id = gpu_id};
    if (!CONTROL(session, session->client, NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2, id)) return false;
    /* The host's page cache may fill such a node, and gives way when the driver needs the room. */
    if (id.numa_node >= 0)
        return fail(session, "a GPU's memory", " is the host's NUMA node ", (uint64_t)id.numa_node);
    struct rm_device device = {id.device_instance, session->client, .va_mode = VA_MODE_MULTIPLE};
    if (!allocate(session, "allocating NV01_DEVICE_0", session->client, DEVICE_HANDLE,
                  NV01_DEVICE_0, &device, sizeof device))
        return false;
    bool read = allocate(session, "allocating NV20_SUBDEVICE_0", DEVICE_HANDLE, SUBDEVICE_HANDLE,
                         NV20_SUBDEVICE_0, &id.subdevice_instance, sizeof id.subdevice_instance) &&
                read_uuid(session, gpu) && read_heap(session, gpu);
    if (read && session->pid) read_held(session, gpu);
    if (gpu->held && session->neighbours) read_neighbours(session);
    release(session, DEVICE_HANDLE);
    return read;
}

/* RM gives a device only to a process that has the GPU's own file open. */
static void add_card(struct session *session, const struct rm_card *card) {
    struct survey *survey = session->survey;
    char name[32];
    struct text path = TEXT(name);
    put(&path, "/dev/nvidia");
    put_number(&path, card->minor);
    int fd = open(name, O_RDWR | O_CLOEXEC);
    if (fd < 0) {
        bool not_ours = errno == ENOENT || errno == EPERM || errno == EACCES; /* in a container */
        if (!not_ours) fail(session, name, " cannot be opened: errno ", (uint64_t)errno);
        return;
    }
    struct gpu gpu = {0};
    if (escape(session, "NV_ESC_REGISTER_FD", fd, NV_ESC_REGISTER_FD, &session->control_fd,
               sizeof session->control_fd, NULL) &&
        read_gpu(session, card->gpu_id, &gpu))
        survey->gpus[survey->count++] = gpu;
    sys(SYS_close, fd);
}

static bool is_listed(const uint32_t ids[static RM_MAX_GPUS], uint32_t id) {
    for (unsigned i = 0; i < RM_MAX_GPUS && ids[i] != RM_NO_GPU; i++)
        if (ids[i] == id) return true;
    return false;
}

static void add_cards(struct session *session) {
    struct rm_card cards[RM_MAX_GPUS] = {0};
    uint32_t attached[RM_MAX_GPUS] = {0};
    if (!escape(session, "NV_ESC_CARD_INFO", session->control_fd, NV_ESC_CARD_INFO, cards,
                sizeof cards, NULL) ||
        !CONTROL(session, session->client, NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS, attached))
        return;
    for (const struct rm_card *card = cards; card < cards + RM_MAX_GPUS; card++) {
        if (!card->valid) continue;
        if (is_listed(attached, card->gpu_id)) add_card(session, card);
        else session->survey->asleep++;
    }
}

void survey_neighbours(struct survey *survey, uint32_t pid, struct neighbours *neighbours) {
    *survey = (struct survey){0};
    if (neighbours) neighbours->count = 0;
    int control_fd = open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
    struct session session = {survey, control_fd, 0, pid, neighbours};
    if (session.control_fd < 0) {
        fail(&session, "/dev/nvidiactl", " cannot be opened: errno ", (uint64_t)errno);
        return;
    }
    session.client =
        allocate(&session, "allocating NV01_ROOT_CLIENT", 0, 0, NV01_ROOT_CLIENT, NULL, 0);
    if (session.client) {
        add_cards(&session);
        release(&session, session.client);
    }
    sys(SYS_close, session.control_fd);
}

void survey_gpus(struct survey *survey, uint32_t pid) { survey_neighbours(survey, pid, NULL); }

uint64_t survey_held(const struct survey *survey) {
    uint64_t total = 0;
    for (unsigned i = 0; i < survey->count; i++) total += survey->gpus[i].held;
    return total;
}

uint64_t survey_imported(const struct survey *survey) {
    uint64_t total = 0;
    for (unsigned i = 0; i < survey->count; i++) total += survey->gpus[i].imported;
    return total;
}
