#include "store/image.h"

#include <sys/stat.h>
#include <sys/utsname.h>

#include "base/settings.h"
#include "store/folder.h"
#include "store/trouble.h"
#include "store/witness.h"

static struct {
    char chosen[PATH_ROOM];
    char home[PATH_ROOM]; /* where it was last written */
    struct key key;
    bool held; /* memory that is off the GPU may rest on the entries */
    bool writing, dumped;
    unsigned depth; /* of `image_begin` */

    atomic_flag adding;
    struct entry *entries;
    size_t count, pinned; /* the first `pinned` are in the manifest */
    size_t room;          /* in bytes */
    uint64_t written_bytes, found_bytes;

    char manifest[FILE_NAME_ROOM]; /* empty if there is none */
    struct owner owner;            /* who wrote it */
} image;

static struct owner this_process(void) {
    enum { STARTED_FIELD = 22 };
    struct owner owner = {.pid = (uint64_t)sys(SYS_getpid)};
    struct stat space;
    char text[1024];
    if (!sys(SYS_newfstatat, AT_FDCWD, "/proc/self/ns/pid", &space, 0))
        owner.pid_namespace = space.st_ino;
    read_file("/proc/sys/kernel/random/boot_id", owner.boot, sizeof owner.boot);
    read_file("/proc/self/stat", text, sizeof text);
    const char *at = strrchr(text, ')');
    for (int field = 2; at && field < STARTED_FIELD; field++) at = strchr(at + 1, ' ');
    if (at) scan_number(at, &owner.started);
    return owner;
}

/* A copy that CRIU made must leave the manifest for the next copy. */
static bool manifest_is_ours(void) {
    struct owner us = this_process();
    return *image.manifest && !memcmp(&us, &image.owner, sizeof us);
}

const char *image_folder(void) {
    if (image.held) return image.home;
    return *image.chosen || !settings.fast ? image.chosen : settings.store;
}

static void copy_path(char to[static PATH_ROOM], const char *path) {
    struct text text = {to, 0, PATH_ROOM, NULL};
    if (*path && *path != '/' && sys(SYS_getcwd, to, PATH_ROOM - 1) > 0) {
        text.length = strlen(to);
        put(&text, "/");
    }
    put(&text, path);
}

void image_choose(const char *folder) { copy_path(image.chosen, folder); }

void image_rehome(const char *folder) {
    if (!strcmp(settings.store, image.home)) copy_path(settings.store, folder);
    copy_path(image.home, folder);
}

static void drop_entries(void) {
    if (image.room) sys(SYS_munmap, image.entries, image.room);
    image.count = image.pinned = image.room = 0;
    image.held = image.dumped = false;
    *image.manifest = 0;
}

static bool write_manifest(void);

/* The pin stays whether or not it can be marked. */
static void keep_for_dump(void) {
    struct key key;
    image.dumped = true;
    if (folder_open(image.home, &key)) write_manifest();
    folder_close();
    trouble_clear();
}

void image_watch(bool watching) {
    if (watching && image.held && !image.dumped) witness_post();
    else if (!watching && witness_dismiss() && manifest_is_ours()) keep_for_dump();
}

void image_release(void) {
    char path[PATH_ROOM + FILE_NAME_ROOM];
    image_watch(false);
    if (*image.manifest && !image.dumped && manifest_is_ours()) {
        struct text text = TEXT(path);
        put(&text, image.home);
        put(&text, "/");
        put(&text, image.manifest);
        sys(SYS_unlinkat, AT_FDCWD, path, 0);
    }
    drop_entries();
}

static bool open_to_write(void) {
    struct key key;
    if (!image.held) {
        image_release(); /* of a manifest whose sync failed */
        copy_path(image.home, image_folder());
        image.written_bytes = image.found_bytes = 0;
    }
    if (!folder_open(image.home, &key)) return false;
    if (image.held && memcmp(&key, &image.key, sizeof key)) {
        folder_close();
        return trouble("its key is not the one that the image was written with", "", 0);
    }
    image.key = key;
    return true;
}

bool image_begin(bool writing, struct key *key, const struct resources *resources) {
    if (!image.depth) trouble_clear();
    if (writing && !image.writing) {
        folder_close();
        if (!open_to_write()) return false;
        image.writing = true;
    } else if (!image.depth && !folder_open(image.home, NULL)) {
        return false;
    }
    image.dumped |= writing && resources->traced;
    image.depth++;
    *key = image.key;
    return true;
}

static bool grow(void) {
    size_t room = larger(2 * image.room, 64 * KIB);
    long moved = image.room ? sys(SYS_mremap, image.entries, image.room, room, MREMAP_MAYMOVE)
                            : sys(SYS_mmap, NULL, room, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (failed(moved)) return trouble("cannot list the chunks", "", moved);
    image.entries = (struct entry *)moved;
    image.room = room;
    return true;
}

bool image_add(const struct entry *entry, bool written) {
    while (atomic_flag_test_and_set(&image.adding)) sys(SYS_sched_yield);
    bool fits = (image.count + 1) * sizeof *entry <= image.room || grow();
    if (fits) image.entries[image.count++] = *entry;
    *(written ? &image.written_bytes : &image.found_bytes) += entry->length;
    atomic_flag_clear(&image.adding);
    return fits;
}

static bool write_manifest(void) {
    struct timespec now;
    struct utsname names = {0};
    char name[FILE_NAME_ROOM];
    struct text text = TEXT(name);
    bool ours = manifest_is_ours();
    put(&text, ours ? image.manifest : "images/");
    long error = ours ? 0 : put_random(&text);

    clock_gettime(CLOCK_REALTIME, &now);
    sys(SYS_uname, &names);
    struct manifest head = {
        image.dumped ? MANIFEST_DUMPED : 0, (uint64_t)now.tv_sec, this_process(), {0}};
    memcpy(head.host, names.nodename, sizeof head.host);
    struct seal seal = seal_of(MANIFEST_MAGIC);
    struct iovec parts[] = {{&head, sizeof head},
                            {image.entries, image.count * sizeof *image.entries},
                            {&seal, sizeof seal}};
    if (error || (error = folder_write(name, parts, COUNT(parts), true)))
        return trouble("cannot write", name, error);
    strcpy(image.manifest, name);
    image.owner = head.owner;
    image.pinned = image.count;
    return folder_sync("images");
}

bool image_end(bool complete) {
    if (image.writing && complete && !in_trouble() && folder_sync("chunks") && write_manifest())
        image.held = true;
    if (!--image.depth) {
        /* What no manifest names may be swept away once the lock is gone. */
        if (image.writing) image.count = image.pinned;
        folder_close();
        if (image.writing) image_watch(true);
        image.writing = false;
    }
    return !in_trouble();
}

void image_put_status(struct text *out) {
    const char *folder = image_folder();
    put_field(out, "store.", "folder", folder);
    put_field(out, "store.", "image", image.held ? base_name(image.manifest) : NULL);
    put_number_field(out, "store.", "on_disk", *folder && folder_is_on_disk(folder));
    put_number_field(out, "store.", "written", image.written_bytes);
    put_number_field(out, "store.", "found", image.found_bytes);
}

void image_forget(void) {
    folder_forget();
    witness_dismiss();
    image.room = 0; /* another thread may have been moving the list */
    drop_entries();
    atomic_flag_clear(&image.adding);
    image.depth = 0;
    image.writing = false;
    *image.chosen = 0;
}
