#include "store/witness.h"

#include <sys/stat.h>

#include "base/sys.h"
#include "base/text.h"

#define NAME "ckptscope-witness"
enum { CLOSE_ON_EXEC = 1, FIRST_FREE = 3 /* a closed standard stream must stay closed */ };

static long witness = -1;

void witness_post(void) {
    static const struct timespec never[2] = {{0}, {0}};
    if (witness >= 0) return;
    long fd = sys(SYS_memfd_create, NAME, CLOSE_ON_EXEC);
    if (fd < 0) return;
    if (!sys(SYS_fallocate, fd, 0, 0, 1) && !sys(SYS_utimensat, fd, NULL, never, 0))
        witness = sys(SYS_fcntl, fd, F_DUPFD_CLOEXEC, FIRST_FREE);
    sys(SYS_close, fd);
}

/* The program may have closed it, and been given its number for something else. */
static bool is_ours(long fd) {
    static const char ours[] = "/memfd:" NAME " (deleted)";
    char link[40], target[sizeof ours] = {0};
    struct text text = TEXT(link);
    put(&text, "/proc/self/fd/");
    put_number(&text, (uint64_t)fd);
    sys(SYS_readlinkat, AT_FDCWD, link, target, sizeof target - 1);
    return !strcmp(target, ours);
}

bool witness_dismiss(void) {
    struct stat file = {0};
    if (witness >= 0 && is_ours(witness)) {
        sys(SYS_fstat, witness, &file);
        sys(SYS_close, witness);
    }
    witness = -1;
    return file.st_atim.tv_sec != 0;
}
