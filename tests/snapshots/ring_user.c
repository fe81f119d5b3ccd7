/* Calls libc's `syscall` as programs do, and prints what came of it. */
#include <errno.h>
#include <linux/io_uring.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef WITH_LIBUV
const char *message = "libuv: io_uring_enter(wakeup)";
#endif

/* The tag of a request that went through a new ring, or minus the error. */
static long round_trip(unsigned entries) {
    struct io_uring_params p = {0};
    long fd = syscall(SYS_io_uring_setup, entries, &p);
    if (fd < 0) return -errno;
    int access = PROT_READ | PROT_WRITE;
    size_t length = p.cq_off.cqes + p.cq_entries * sizeof(struct io_uring_cqe);
    size_t requests = p.sq_entries * sizeof(struct io_uring_sqe);
    char *ring = (char *)syscall(SYS_mmap, NULL, length, access, MAP_SHARED, fd, 0L);
    struct io_uring_sqe *request =
        (void *)syscall(SYS_mmap, NULL, requests, access, MAP_SHARED, fd, IORING_OFF_SQES);
    *request = (struct io_uring_sqe){.opcode = IORING_OP_NOP, .user_data = 77};
    *(unsigned *)(ring + p.sq_off.tail) = 1;
    if (syscall(SYS_io_uring_enter, fd, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0L) != 1) return -errno;
    return (long)((struct io_uring_cqe *)(ring + p.cq_off.cqes))->user_data;
}

int main(void) {
    printf("%ld %ld", round_trip(256), round_trip(8));
    printf(" %d", syscall(SYS_io_uring_setup, 256, NULL) == -1 && errno == EFAULT);
    errno = EDOM;
    printf(" %d", syscall(SYS_getpid) == getpid() && errno == EDOM);
    long child = syscall(SYS_clone, SIGCHLD, 0L, 0L, 0L, 0L);
    if (!child) _exit(5);
    int status;
    printf(" %d\n", waitpid((pid_t)child, &status, 0) == child ? WEXITSTATUS(status) : -1);
}
