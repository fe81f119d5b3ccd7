#include "record/descriptions.h"

#include <link.h>
#include <sys/stat.h>

#include "base/settings.h"
#include "base/text.h"
#include "record/rows.h"
#include "record/stacks.h"

enum { ID_BITS = 22, KIND_BITS = 2, HASH_SHIFT = ID_BITS + KIND_BITS };
enum { MAX_BUILD_ID = 64 };

struct module {
    char path[PATH_ROOM], id[MAX_BUILD_ID];
    size_t id_length, base, low, high;
};

static struct {
    /* Files that the segment describes, each in one word: 40 bits of hash, the kind and the id. */
    _Atomic uint64_t files[256];
    atomic_uint last_id;   /* of a path */
    struct module libcuda; /* kept for a forked child, which cannot ask the loader */
} described;

static enum file_kind kind_of(const char *path, const struct stat *status) {
    const char *name = base_name(path);
    if (S_ISFIFO(status->st_mode)) return FILE_PIPE;
    if (!strcmp(name, "nvidia-uvm")) return FILE_UVM;
    if (strncmp(name, "nvidia", 6)) return FILE_OTHER;
    return !strcmp(name + 6, "ctl") || (name[6] >= '0' && name[6] <= '9') ? FILE_RM : FILE_OTHER;
}

static __attribute__((noinline)) struct file describe_path(int fd, const struct stat *status) {
    char link[48], path[PATH_ROOM];
    struct text name = TEXT(link);
    put(&name, "/proc/self/fd/");
    put_number(&name, (uint64_t)fd);
    long got = sys(SYS_readlinkat, AT_FDCWD, link, path, sizeof path - 1);
    size_t length = got < 0 ? 0 : (size_t)got;
    path[length] = 0;
    struct file file = {0, kind_of(path, status)};
    struct row *row = segment_append(part_room(length));
    if (row) {
        row->path = file.path = ++described.last_id;
        put_part(parts_of(row), TAG_DATA, path, length);
        commit(row, DESCRIPTION_PATH, 0);
    }
    return file;
}

struct file describe_file(int fd) {
    struct stat status;
    if (fd < 0 || sys(SYS_fstat, fd, &status)) return (struct file){0};
    const uint64_t golden = 0x9e3779b97f4a7c15;
    uint64_t hash = (status.st_dev * golden + status.st_ino) * golden;
    _Atomic uint64_t *entry = &described.files[hash >> 56];
    uint64_t known = *entry;
    if (known && known >> HASH_SHIFT == hash >> HASH_SHIFT)
        return (struct file){known & ((1 << ID_BITS) - 1), known >> ID_BITS & 3};
    struct file file = describe_path(fd, &status);
    if (file.path && file.path < 1 << ID_BITS)
        *entry = hash >> HASH_SHIFT << HASH_SHIFT | (uint64_t)file.kind << ID_BITS | file.path;
    return file;
}

static size_t find_build_id(const struct dl_phdr_info *module, const ElfW(Phdr) *notes,
                            const char **id) {
    const char *at = (const char *)(module->dlpi_addr + notes->p_vaddr), *end = at + notes->p_memsz;
    while (notes->p_align == 4 && (size_t)(end - at) >= sizeof(ElfW(Nhdr))) {
        const ElfW(Nhdr) *note = (const ElfW(Nhdr) *)at;
        size_t name = round_up(note->n_namesz, 4), size = round_up(note->n_descsz, 4);
        if (sizeof *note + name + size > (size_t)(end - at)) break;
        if (note->n_type == NT_GNU_BUILD_ID && name == 4 && !memcmp(note + 1, "GNU", 4)) {
            *id = at + sizeof *note + name;
            return smaller(note->n_descsz, MAX_BUILD_ID);
        }
        at += sizeof *note + name + size;
    }
    return 0;
}

/* Tools that rewrite libraries can leave a note outside what is loaded. */
static bool is_loaded(const struct dl_phdr_info *module, const ElfW(Phdr) *inner) {
    for (const ElfW(Phdr) *p = module->dlpi_phdr; p < module->dlpi_phdr + module->dlpi_phnum; p++)
        if (p->p_type == PT_LOAD && p->p_flags & PF_R && inner->p_vaddr >= p->p_vaddr &&
            inner->p_vaddr + inner->p_memsz <= p->p_vaddr + p->p_filesz)
            return true;
    return false;
}

static void put_module(const struct module *module) {
    size_t length = strlen(module->path);
    struct row *row = segment_append(part_room(length) + part_room(module->id_length));
    if (!row) return;
    row->offset = module->base;
    row->addr = module->base + module->low;
    row->length = module->high - module->low;
    char *next = put_part(parts_of(row), TAG_DATA, module->path, length);
    put_part(next, TAG_BUILD_ID, module->id, module->id_length);
    commit(row, DESCRIPTION_MODULE, 0);
}

static int describe_module(struct dl_phdr_info *info, size_t size, void *unused) {
    (void)size, (void)unused;
    struct module module = {.base = info->dlpi_addr, .low = SIZE_MAX};
    const char *id = "";
    for (const ElfW(Phdr) *p = info->dlpi_phdr; p < info->dlpi_phdr + info->dlpi_phnum; p++) {
        if (p->p_type == PT_NOTE && !module.id_length && is_loaded(info, p))
            module.id_length = find_build_id(info, p, &id);
        if (p->p_type != PT_LOAD) continue;
        module.low = smaller(module.low, p->p_vaddr);
        module.high = larger(module.high, p->p_vaddr + p->p_memsz);
    }
    memcpy(module.id, id, module.id_length);
    struct text path = TEXT(module.path);
    if (*info->dlpi_name) put(&path, info->dlpi_name);
    else /* the loader has no name for the program itself */
        sys(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", module.path, sizeof module.path - 1);
    if (!strncmp(base_name(module.path), "libcuda.so", 10)) {
        described.libcuda = module;
        stacks_set_code(module.base + module.low, module.base + module.high);
    }
    if (module.high) put_module(&module);
    return 0;
}

void describe_process(void) {
    static char command[16 * KIB];
    for (size_t i = 0; i < COUNT(described.files); i++) described.files[i] = 0;
    described.last_id = 0;
    size_t length = read_file("/proc/self/cmdline", command, sizeof command);
    struct row *row = segment_append(part_room(length));
    if (row) {
        put_part(parts_of(row), TAG_DATA, command, length);
        commit(row, DESCRIPTION_COMMAND, 0);
    }
}

void describe_modules(void) { dl_iterate_phdr(describe_module, NULL); }

void describe_libcuda(void) {
    if (described.libcuda.high) put_module(&described.libcuda);
}
