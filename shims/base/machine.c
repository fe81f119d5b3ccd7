#include "base/machine.h"

#include "base/sys.h"
#include "base/text.h"

enum { FILE_ROOM = 4096, NAME_ROOM = 1024 };
#define UNLIMITED UINT64_MAX

static const char *slurp(const char *folder, const char *name, char text[static FILE_ROOM]) {
    char buffer[NAME_ROOM];
    struct text path = TEXT(buffer);
    put(&path, folder);
    put(&path, name);
    read_file(buffer, text, FILE_ROOM);
    return text;
}

static uint64_t quota_cores(const char *folder) {
    char text[FILE_ROOM];
    uint64_t quota, period = 0;
    const char *rest = scan_number(slurp(folder, "/cpu.max", text), &quota);
    if (rest) scan_number(rest, &period);
    else if (scan_number(slurp(folder, "/cpu.cfs_quota_us", text), &quota))
        scan_number(slurp(folder, "/cpu.cfs_period_us", text), &period);
    return period ? quota / period : UNLIMITED;
}

static uint64_t room_in_group(const char *folder) {
    static const struct {
        const char *limit, *usage, *reclaimable[2];
    } versions[] = {
        {"/memory.max", "/memory.current", {"inactive_file ", "active_file "}},
        {"/memory.limit_in_bytes",
         "/memory.usage_in_bytes",
         {"total_inactive_file ", "total_active_file "}},
    };
    char text[FILE_ROOM];
    uint64_t limit, usage, cache;
    for (size_t v = 0; v < COUNT(versions); v++) {
        if (!scan_number(slurp(folder, versions[v].limit, text), &limit) ||
            !scan_number(slurp(folder, versions[v].usage, text), &usage))
            continue;
        slurp(folder, "/memory.stat", text);
        for (size_t i = 0; i < 2; i++)
            if (scan_line(text, versions[v].reclaimable[i], &cache)) usage -= smaller(cache, usage);
        return limit - smaller(usage, limit);
    }
    return UNLIMITED;
}

static bool lists(const char *names, const char *wanted) {
    size_t length = strlen(wanted);
    for (const char *at = names; (at = strstr(at, wanted)); at++)
        if ((at == names || at[-1] == ',') && (!at[length] || at[length] == ',')) return true;
    return false;
}

/* The least `measure` of our group and its ancestors, in cgroup v1 and v2. Inside a container the
 * path often does not exist and the mount's root is our group, which walking up also finds. */
static uint64_t least_over_cgroups(const char *root, const char *controller,
                                   uint64_t (*measure)(const char *folder)) {
    char lines[FILE_ROOM], buffer[NAME_ROOM], *position;
    uint64_t least = UNLIMITED;
    slurp(root, "/proc/self/cgroup", lines);
    for (char *line = strtok_r(lines, "\n", &position); line;
         line = strtok_r(NULL, "\n", &position)) {
        char *names = strchr(line, ':'), *group = names ? strchr(++names, ':') : NULL;
        if (!group) continue;
        *group++ = 0;
        if (*names && !lists(names, controller)) continue;
        struct text folder = TEXT(buffer);
        put(&folder, root);
        put(&folder, *names ? "/sys/fs/cgroup/" : "/sys/fs/cgroup");
        if (*names) put(&folder, controller);
        char *mount_end = buffer + folder.length, *slash;
        put(&folder, group);
        for (;; *slash = 0) {
            least = smaller(least, measure(buffer));
            if (!(slash = strrchr(mount_end, '/'))) break;
        }
    }
    return least;
}

unsigned usable_cores(const char *root) {
    uint64_t mask[128] = {0}, cores = 0;
    sys(SYS_sched_getaffinity, 0, sizeof mask, mask);
    for (size_t i = 0; i < COUNT(mask); i++) cores += (uint64_t)__builtin_popcountll(mask[i]);
    return (unsigned)larger(1, smaller(cores, least_over_cgroups(root, "cpu", quota_cores)));
}

uint64_t memory_headroom(const char *root) {
    char text[FILE_ROOM];
    uint64_t available, room = least_over_cgroups(root, "memory", room_in_group);
    if (scan_line(slurp(root, "/proc/meminfo", text), "MemAvailable:", &available))
        room = smaller(room, available * KIB);
    return room;
}

bool under_ptrace(void) {
    char text[FILE_ROOM], buffer[64];
    struct text task = TEXT(buffer);
    uint64_t tracer;
    put(&task, "/proc/self/task/");
    put_number(&task, (uint64_t)sys(SYS_gettid));
    /* In doubt say yes: that only means finishing all work before the reply. */
    return !scan_line(slurp(buffer, "/status", text), "TracerPid:", &tracer) || tracer;
}

void share_huge_zeros(char *base, size_t length) {
    char setting[8];
    read_file("/sys/kernel/mm/transparent_hugepage/use_zero_page", setting, sizeof setting);
    if (*setting == '1') sys(SYS_madvise, base, length, MADV_HUGEPAGE);
}
