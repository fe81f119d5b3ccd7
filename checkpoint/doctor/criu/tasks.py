"""Sessions, terminals, namespaces and tracers that stop CRIU."""

import os
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptscope.checkpoint.doctor.criu.obstacle import Obstacle, Rule, Task
from ckptscope.checkpoint.host import procfs

_SHELL_JOB = "Start it with `setsid` and its output in a file, or pass --shell-job both ways."
NO_LEADER = Rule("does not lead a session.", _SHELL_JOB, ("--shell-job",))
TERMINAL = Rule("uses a terminal from outside the tree: {}.", _SHELL_JOB, ("--shell-job",))
TRACED = Rule("is traced by {}, so CRIU cannot trace it.", "Detach that tracer.")
DEAD_LEADER = Rule(
    "has lost its main thread while others run.", "Keep the main thread alive, or restart it."
)
STOPPED_THREAD = Rule("has a thread stopped by itself: {}.", "Send the process SIGCONT.")
NESTED = Rule(
    "is in a namespace that the tree's root is not in: {}.",
    "CRIU can nest only mount and network namespaces. Dump from the first process inside.",
)
WITHOUT_INIT = Rule(
    "is in another pid namespace than we are, and is not its first process.",
    "Dump the whole container through its runtime, or run CRIU inside it.",
)
CONTAINER = Rule(
    "has mounts of its own, and CRIU must be told of each one that comes from outside.",
    "Dump it through its runtime, such as `podman container checkpoint`, or run CRIU inside it.",
)
OUTSIDE_PIDFD = Rule(
    "has a pidfd of a process outside the tree: {}.", "Close it, or dump that process too."
)

_UNNESTABLE = ("pid", "user", "ipc", "uts", "cgroup", "time")
_PTY_MAJOR = 136
_OTHER_TERMINALS = (3, 4, 188, 204)


class SessionPlace(NamedTuple):
    """Where a process stands among sessions and jobs."""

    parent: int
    group: int
    session: int
    terminal: int  # the device number of the controlling one, or 0


def place(pid: int) -> SessionPlace | None:
    fields = procfs.read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return SessionPlace(*map(int, fields[1:5])) if fields else None


def has_other_namespace(pid: int, other: int, kind: str) -> bool:
    """Return whether the two are known to be in different namespaces of that kind."""
    try:
        return os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/{other}/ns/{kind}")
    except OSError:
        return False


def root_obstacles(root: int) -> Iterator[Obstacle]:
    if (found := place(root)) and found.session != root:
        yield Obstacle(NO_LEADER)
    is_init = procfs.status(root).get("NSpid", "1").split()[-1] == "1"
    if has_other_namespace(root, os.getpid(), "pid") and not is_init:
        yield Obstacle(WITHOUT_INIT)
    if has_other_namespace(root, os.getpid(), "mnt"):
        yield Obstacle(CONTAINER)


def _terminals(task: Task, tree: Sequence[Task]) -> Iterator[Obstacle]:
    masters = {fd.field("tty-index") for member in tree for fd in member.descriptors}

    def is_outside(device: int) -> bool:
        if os.major(device) == _PTY_MAJOR:
            return str(os.minor(device)) not in masters
        return os.major(device) in _OTHER_TERMINALS

    held = [fd for fd in task.descriptors if stat.S_ISCHR(fd.status.st_mode)]
    yield from (Obstacle(TERMINAL, fd.link) for fd in held if is_outside(fd.status.st_rdev))
    if (found := place(task.pid)) and is_outside(found.terminal):
        yield Obstacle(TERMINAL, "its controlling one")


def _threads(pid: int) -> Iterator[Obstacle]:
    states = {}
    for tid in procfs.numbered(f"/proc/{pid}/task"):
        status = procfs.status(tid)
        states[tid] = status.get("State", "X")[0]
        if (tracer := status.get("TracerPid", "0")) != "0":
            yield Obstacle(TRACED, f"process {tracer}")
    if states.get(pid) == "Z" and len(states) > 1:
        yield Obstacle(DEAD_LEADER)
    elif states.get(pid) not in ("T", "t"):
        yield from (Obstacle(STOPPED_THREAD, str(tid)) for tid in states if states[tid] == "T")


def obstacles(task: Task, tree: Sequence[Task]) -> Iterator[Obstacle]:
    """The first task of `tree` is its root."""
    yield from _terminals(task, tree)
    yield from _threads(task.pid)
    for kind in _UNNESTABLE:
        if has_other_namespace(task.pid, tree[0].pid, kind):
            yield Obstacle(NESTED, kind)
    pids = {"-1", *(str(member.pid) for member in tree)}  # a dead one's pidfd can be dumped
    for fd in task.descriptors:
        if "pidfd" in fd.link and (fd.field("Pid") or "-1") not in pids:
            yield Obstacle(OUTSIDE_PIDFD, f"{fd.number} (process {fd.field('Pid')})")
