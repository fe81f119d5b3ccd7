/* A replica's listeners may have other ports and names than its program remembers. If it dialled
 * the old ones, it would reach the original or another replica. So `connect` leads it to its own,
 * by a table in the replica's /dev/shm. Any other process finds no table there.
 * snapshots/routes.py writes it. */
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "replica/next.h"

static const char TABLE[] = "/dev/shm/ckptscope-routes";
static const char HEAD[12] = "CKPTROUT\1\0\0"; /* the magic, and the version as a u32 */
enum { NAME_ROOM = 108, NAME_AT = offsetof(struct sockaddr_un, sun_path) };

struct route {
    uint16_t family; /* AF_UNIX, or AF_INET for both versions of IP */
    uint16_t old_length, new_length;
    uint8_t address[16];                 /* of the listener, as IPv6 has it; zeros for any */
    char old[NAME_ROOM], new[NAME_ROOM]; /* names, or ports in the network's order */
};

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct sockaddr_un named;
};

/* Anybody may write in the machine's own /dev/shm, so it matters whose the file is. */
static long open_table(void) {
    long fd = sys(SYS_openat, AT_FDCWD, TABLE, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    struct stat file;
    char head[sizeof HEAD];
    if (fd < 0) return fd;
    if (!sys(SYS_fstat, fd, &file) && S_ISREG(file.st_mode) && !(file.st_mode & 022) &&
        (!file.st_uid || file.st_uid == sys(SYS_geteuid)) &&
        sys(SYS_read, fd, head, sizeof head) == sizeof head && !memcmp(head, HEAD, sizeof head))
        return fd;
    sys(SYS_close, fd);
    return -1;
}

static bool is_this_machine(union address to, socklen_t length) {
    long probe = sys(SYS_socket, to.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe < 0) return true; /* better refused than answered by another replica */
    to.v4.sin_port = 0;         /* it is at the same place in both versions */
    bool is_ours = !sys(SYS_bind, probe, &to, length);
    sys(SYS_close, probe);
    return is_ours;
}

static bool follow_port(const struct route *route, int fd, union address *to, socklen_t length) {
    static const uint8_t any[16], any_v4[16] = {[10] = 0xff, 0xff};
    uint8_t address[16] = {[10] = 0xff, 0xff};
    if (to->any.sa_family == AF_INET && length >= sizeof to->v4)
        memcpy(address + 12, &to->v4.sin_addr, 4);
    else if (to->any.sa_family == AF_INET6 && length >= sizeof to->v6)
        memcpy(address, &to->v6.sin6_addr, 16);
    else return false;
    int kind = 0;
    if (memcmp(&to->v4.sin_port, route->old, 2) ||
        sys(SYS_getsockopt, fd, SOL_SOCKET, SO_TYPE, &kind, &(socklen_t){sizeof kind}) ||
        kind != SOCK_STREAM)
        return false;
    bool reaches = !memcmp(address, route->address, 16) || !memcmp(address, any, 16) ||
                   !memcmp(address, any_v4, 16) ||
                   (!memcmp(route->address, any, 16) && is_this_machine(*to, length));
    if (reaches) memcpy(&to->v4.sin_port, route->new, 2);
    return reaches;
}

static bool follow_name(const struct route *route, union address *to, socklen_t *length) {
    if (to->any.sa_family != AF_UNIX || *length <= NAME_AT) return false;
    char *name = to->named.sun_path;
    size_t count = *name ? strnlen(name, *length - NAME_AT) : *length - NAME_AT;
    if (count != route->old_length || memcmp(name, route->old, count) ||
        route->new_length > NAME_ROOM)
        return false;
    memcpy(name, route->new, NAME_ROOM);
    *length = NAME_AT + route->new_length;
    return true;
}

/* Returns whether `to` and `length` have been set to another address than was asked for. */
static bool reroute(int fd, const void *asked, union address *to, socklen_t *length) {
    long table = asked && *length <= sizeof *to ? open_table() : -1;
    if (table < 0) return false;
    memset(to, 0, sizeof *to);
    memcpy(to, asked, *length);
    struct route route;
    bool found = false;
    while (!found && sys(SYS_read, table, &route, sizeof route) == sizeof route)
        found = route.family == AF_UNIX ? follow_name(&route, to, length)
                                        : follow_port(&route, fd, to, *length);
    sys(SYS_close, table);
    return found;
}

static struct next next_connect = {.name = "connect"};

__attribute__((constructor)) static void find_next_connect(void) { next_function(&next_connect); }

EXPORT int on_connect(int fd, const void *asked, socklen_t length) __asm__("connect");
int on_connect(int fd, const void *asked, socklen_t length) {
    union address moved;
    const void *to = reroute(fd, asked, &moved, &length) ? &moved : asked;
    int (*next)(int, const void *, socklen_t) = next_function(&next_connect);
    return next ? next(fd, to, length) : (int)as_libc(sys(SYS_connect, fd, to, length));
}
