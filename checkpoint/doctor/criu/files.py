"""Open files and mappings that CRIU cannot dump, or only with a flag."""

import os
import stat
from collections.abc import Iterator, Sequence

from ckptscope.checkpoint.doctor.criu.obstacle import Descriptor, Obstacle, Rule, Task
from ckptscope.checkpoint.host import procfs
from ckptscope.text import MIB, size

IO_URING = Rule(
    "uses io_uring, which CRIU cannot dump: {}.",
    "If it is libuv's, as in uvloop, PyTorch and Node, start the program with `ckptscope run` and "
    "without UV_USE_IO_URING=1. Otherwise switch io_uring off in the library that uses it.",
)
KERNEL_OBJECT = Rule("holds what CRIU cannot dump: {}.", "Close that before a dump.")
DEVICE = Rule("holds a device that CRIU cannot dump: {}.", "Close and unmap it before a dump.")
RDMA = Rule(
    "holds an RDMA device, which CRIU cannot dump: {}.",
    "Start it with NCCL_IB_DISABLE=1 and UCX_TLS=^ib, or close the device before a dump.",
)
NVIDIA = Rule(
    "holds {} without being a CUDA process, so the plugin does not close that.",
    "It comes from NVML or from a fork. Call nvmlShutdown, or start children with `spawn`.",
)
LOCK = Rule(
    "has a lock on {}.", "Pass --file-locks to the dump and the restore.", ("--file-locks",)
)
GHOST = Rule(
    "uses a deleted file that is larger than the 1 MiB that CRIU copies: {}.",
    "Pass --ghost-limit with at least that size, or close the file.",
)
UNSEEN_GHOST = Rule(
    "maps a deleted file, which only root can look at: {}.",
    "It may take --ghost-limit or --link-remap. Ask again as root.",
)
RENAMED = Rule(
    "uses a file whose name is gone while another remains, as with POSIX semaphores: {}.",
    "Pass --link-remap. Such a dump can be restored only once.",
    ("--link-remap",),
)
FOREIGN_MOUNT = Rule(
    "has a file open on a mount that it can no longer see: {}.",
    "Close it, or name it to the dump with --external and to the restore with --inherit-fd.",
)
PACKET_PIPE = Rule("has a pipe in packet mode: {}.", "Make the pipe without O_DIRECT.")
WATCH_ON_OVERLAY = Rule(
    "watches files on an overlay, whose handles CRIU may not be able to open again: {}.",
    "Switch off file watching, such as a server's reload option, or watch a volume instead.",
)
SYSTEM_V = Rule(
    "maps System V shared memory without an IPC namespace of its own: {}.",
    "Start the tree under `unshare --ipc`, or in a container.",
)
UPROBES = Rule(
    "has been probed with uprobes.",
    "Pass --allow-uprobes to the dump and the restore.",
    ("--allow-uprobes",),
)
CAPTURE = Rule(
    "has a live capture mapped, which CRIU does not save: {}.",
    "Stop the trace, or start the program with `ckptscope run`.",
)
OUTSIDE_PIPE = Rule(
    "has a pipe to a process outside the tree, and after a restore nobody is at its end: {}.",
    "Redirect it to a file, or pass --inherit-fd to the restore.",
    check="criu-restore",
)
SHARED_MEMORY = Rule(
    "uses a file in memory, which CRIU does not save: {}.",
    "Keep that file until the restore, or copy it along with the images.",
    check="criu-restore",
)

_DELETED = " (deleted)"
_GHOST_LIMIT = MIB
_KNOWN_ANONYMOUS = frozenset(
    ("eventfd", "eventpoll", "inotify", "fanotify", "signalfd", "timerfd", "pidfd", "bpf-map")
)
_SAVED_AS_MEMORY = ("/memfd:", "/dev/zero", "/anon_hugepage", "/[aio]", "[anon_shmem:")
_NEVER_SAVED = ("/dmabuf", "/secretmem")
_MEMORY_MAJOR, _TUN, _AUTOFS = 1, os.makedev(10, 200), os.makedev(10, 235)
TERMINAL_MAJORS = (2, 3, 4, 5, *range(128, 144), 188, 204)
_PIDFD_THREAD = os.O_EXCL


def _device(task: Task, path: str, thing: str) -> Iterator[Obstacle]:
    if path.startswith("/dev/nvidia"):
        if not task.uses_cuda:  # what a CUDA process keeps shows only after its checkpoint
            yield Obstacle(NVIDIA, thing)
    else:
        yield Obstacle(RDMA if path.startswith("/dev/infiniband/") else DEVICE, thing)


def _anonymous(link: str, thing: str) -> Obstacle:
    return Obstacle(IO_URING if "io_uring" in link else KERNEL_OBJECT, thing)


def _named_file(path: str, status: os.stat_result, thing: str) -> Iterator[Obstacle]:
    if not status.st_nlink:
        if (taken := status.st_blocks * 512) > _GHOST_LIMIT:
            limit = ("--ghost-limit", f"{-(-taken // MIB)}M")
            yield Obstacle(GHOST, f"{thing}, {size(taken)}", limit)
    elif (path.endswith(_DELETED) and not path.startswith("/proc/")) or "/.nfs" in path:
        yield Obstacle(RENAMED, thing)
    elif path.startswith("/dev/shm/"):
        yield Obstacle(SHARED_MEMORY, path)


def _watches_overlay(descriptor: Descriptor, mounts: Sequence[list[str]]) -> bool:
    for fields in mounts:
        major, minor = map(int, fields[2].split(":"))
        is_overlay = fields[fields.index("-") + 1] == "overlay"
        if is_overlay and f" sdev:{major << 20 | minor:x} " in descriptor.info:
            return True
    return False


def _descriptor(task: Task, fd: Descriptor, mounts: Sequence[list[str]]) -> Iterator[Obstacle]:
    link, status, thing = fd.link, fd.status, str(fd)
    if fd.field("lock"):
        yield Obstacle(LOCK, thing)
    if link.startswith("anon_inode:"):
        kind = link.removeprefix("anon_inode:").strip("[]")
        if kind not in _KNOWN_ANONYMOUS or (kind == "pidfd" and fd.flags & _PIDFD_THREAD):
            yield _anonymous(link, thing)
        elif _watches_overlay(fd, mounts):
            yield Obstacle(WATCH_ON_OVERLAY, thing)
    elif link.startswith(_NEVER_SAVED):
        yield Obstacle(KERNEL_OBJECT, thing)
    elif link.startswith("pipe:"):
        if fd.flags & os.O_DIRECT:
            yield Obstacle(PACKET_PIPE, thing)
    elif link.startswith("/") and not link.startswith("/memfd:"):
        is_character, major = stat.S_ISCHR(status.st_mode), os.major(status.st_rdev)
        if is_character and major in TERMINAL_MAJORS:
            return
        is_known = major == _MEMORY_MAJOR or status.st_rdev in (_TUN, _AUTOFS)
        if stat.S_ISBLK(status.st_mode) or (is_character and not is_known):
            yield from _device(task, link, thing)
        elif mounts and fd.field("mnt_id") not in ("", *(fields[0] for fields in mounts)):
            name = f"file[{int(fd.field('mnt_id')):x}:{status.st_ino:x}]"
            yield Obstacle(FOREIGN_MOUNT, f"{thing}, to CRIU {name}")
        else:
            yield from _named_file(link, status, thing)


def _mapping(task: Task, mapping: procfs.Mapping, own_ipc: bool) -> Iterator[Obstacle]:
    path, thing = mapping.path, f"a mapping of {mapping.path}"
    if path == "[uprobes]":
        yield Obstacle(UPROBES)
    elif path.startswith(("anon_inode:", *_NEVER_SAVED)):
        yield _anonymous(path, thing)
    elif path.startswith("/SYSV"):
        if not own_ipc:
            yield Obstacle(SYSTEM_V, thing)
    elif path.endswith(".segment") and "s" in mapping.permissions:
        yield Obstacle(CAPTURE, os.path.dirname(path))
    elif path.startswith(_SAVED_AS_MEMORY):
        return
    elif path.endswith(_DELETED) or path.startswith("/dev/shm/"):
        try:
            status = os.stat(f"/proc/{task.pid}/map_files/{mapping.start:x}-{mapping.end:x}")
        except PermissionError:
            yield Obstacle(UNSEEN_GHOST if path.endswith(_DELETED) else SHARED_MEMORY, path)
        except OSError:  # unmapped meanwhile
            return
        else:
            yield from _named_file(path, status, thing)
    elif path.startswith("/dev/") and not os.path.isfile(f"/proc/{task.pid}/root{path}"):
        yield from _device(task, path, thing)


def obstacles(task: Task, own_ipc: bool) -> Iterator[Obstacle]:
    """`own_ipc` says whether the tree has an IPC namespace that CRIU would dump with it."""
    mounts = [line.split(" ") for line in procfs.lines(f"/proc/{task.pid}/mountinfo")]
    for descriptor in task.descriptors:
        yield from _descriptor(task, descriptor, mounts)
    for mapping in {mapping.path: mapping for mapping in task.mappings}.values():
        yield from _mapping(task, mapping, own_ipc)


def outside_pipes(tasks: Sequence[Task]) -> Iterator[tuple[int, Obstacle]]:
    """Yield each pipe of which the tree has only one end, once, with a pid that has it."""
    ends: dict[str, dict[int, tuple[int, Descriptor]]] = {}
    for task in tasks:
        for fd in task.descriptors:
            if fd.link.startswith("pipe:"):
                ends.setdefault(fd.link, {}).setdefault(fd.flags & os.O_ACCMODE, (task.pid, fd))
    for by_mode in ends.values():
        if len(by_mode) == 1 and os.O_RDWR not in by_mode:
            ((pid, fd),) = by_mode.values()
            yield pid, Obstacle(OUTSIDE_PIPE, str(fd))
