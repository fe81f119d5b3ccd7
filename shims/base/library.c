#include "base/library.h"

#include "base/sys.h"
#include "base/text.h"

#if defined(__x86_64__)
enum { JUMP_SLOT = R_X86_64_JUMP_SLOT, GLOBAL_DATA = R_X86_64_GLOB_DAT };
#else
enum { JUMP_SLOT = R_AARCH64_JUMP_SLOT, GLOBAL_DATA = R_AARCH64_GLOB_DAT };
#endif

struct search {
    uintptr_t address;
    struct library *library;
};

static const ElfW(Phdr) *header_at(const struct library *library, uint32_t type,
                                   uintptr_t address) {
    for (const ElfW(Phdr) *p = library->headers; p < library->headers + library->count; p++)
        if (p->p_type == type && (!address || address - library->base - p->p_vaddr < p->p_memsz))
            return p;
    return NULL;
}

static int visit(struct dl_phdr_info *module, size_t size, void *argument) {
    (void)size;
    struct search *search = argument;
    *search->library = (struct library){module->dlpi_addr, module->dlpi_phdr, module->dlpi_phnum};
    return !strncmp(base_name(module->dlpi_name), "libcuda.so", 10) &&
           header_at(search->library, PT_LOAD, search->address);
}

bool libcuda_at(const void *address, struct library *library) {
    struct search search = {(uintptr_t)address, library};
    return dl_iterate_phdr(visit, &search);
}

static uintptr_t dynamic_value(const struct library *library, ElfW(Sxword) tag) {
    const ElfW(Phdr) *header = header_at(library, PT_DYNAMIC, 0);
    if (!header) return 0;
    for (const ElfW(Dyn) *d = (const void *)(library->base + header->p_vaddr); d->d_tag; d++)
        if (d->d_tag == tag) return d->d_un.d_val;
    return 0;
}

/* The loader makes these addresses absolute, unless the section is read-only. */
static const void *dynamic_address(const struct library *library, ElfW(Sxword) tag) {
    uintptr_t value = dynamic_value(library, tag);
    return (const void *)(value && value < library->base ? library->base + value : value);
}

static bool is_data(const struct library *library, const void *address) {
    const ElfW(Phdr) *load = header_at(library, PT_LOAD, (uintptr_t)address);
    return load && load->p_flags & PF_W;
}

/* Whether the loader has made its page read-only. */
static bool is_sealed(const struct library *library, const void *address) {
    uintptr_t size = page_size(), page = (uintptr_t)address & -size;
    const ElfW(Phdr) *relro = header_at(library, PT_GNU_RELRO, 0);
    uintptr_t start = relro ? library->base + relro->p_vaddr : 0;
    return relro && page >= (start & -size) && page < ((start + relro->p_memsz) & -size);
}

bool is_writable(const struct library *library, const void *address) {
    return is_data(library, address) && !is_sealed(library, address);
}

static bool write_slot(const struct library *library, void **slot, void *value) {
    uintptr_t size = page_size(), page = (uintptr_t)slot & -size;
    if (!is_data(library, slot)) return false;
    bool sealed = is_sealed(library, slot);
    if (sealed && sys(SYS_mprotect, page, size, PROT_READ | PROT_WRITE)) return false;
    __atomic_store_n(slot, value, __ATOMIC_RELEASE);
    if (sealed) sys(SYS_mprotect, page, size, PROT_READ);
    return true;
}

bool redirect(const struct library *library, const char *name, void *replacement) {
    static const ElfW(Sxword) tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    const ElfW(Sym) *symbols = dynamic_address(library, DT_SYMTAB);
    const char *strings = dynamic_address(library, DT_STRTAB);
    bool written = false;
    for (size_t t = 0; symbols && strings && t < COUNT(tables); t++) {
        const ElfW(Rela) *entries = dynamic_address(library, tables[t][0]);
        size_t count = entries ? dynamic_value(library, tables[t][1]) / sizeof *entries : 0;
        /* Relative relocations come first, name nothing, and are nearly all of libcuda's. */
        size_t first = tables[t][0] == DT_RELA ? dynamic_value(library, DT_RELACOUNT) : 0;
        for (size_t i = first; i < count; i++) {
            uint32_t type = ELF64_R_TYPE(entries[i].r_info);
            if ((type == JUMP_SLOT || type == GLOBAL_DATA) &&
                !strcmp(strings + symbols[ELF64_R_SYM(entries[i].r_info)].st_name, name))
                written |= write_slot(library, (void **)(library->base + entries[i].r_offset),
                                      replacement);
        }
    }
    return written;
}

/* Only the hash table says where the symbols end: with the chain that starts last. */
static size_t symbol_count(const struct library *library) {
    const uint32_t *table = dynamic_address(library, DT_HASH);
    if (table) return table[1];
    if (!(table = dynamic_address(library, DT_GNU_HASH))) return 0;
    const uint32_t *buckets = table + 4 + 2 * table[2], *chains = buckets + table[0];
    size_t last = 0, first = table[1];
    for (const uint32_t *bucket = buckets; bucket < chains; bucket++) last = larger(last, *bucket);
    if (last < first) return first;
    while (!(chains[last - first] & 1)) last++;
    return last + 1;
}

bool next_export(const struct library *library, size_t *cursor, struct function *function) {
    const ElfW(Sym) *symbols = dynamic_address(library, DT_SYMTAB);
    const char *strings = dynamic_address(library, DT_STRTAB);
    for (size_t count = symbols && strings ? symbol_count(library) : 0; *cursor < count;) {
        const ElfW(Sym) *symbol = &symbols[(*cursor)++];
        if (symbol->st_shndx == SHN_UNDEF || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC) continue;
        *function = (struct function){strings + symbol->st_name,
                                      (void *)(library->base + symbol->st_value), symbol->st_size};
        return true;
    }
    return false;
}
