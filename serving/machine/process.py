"""A server's processes: starting them, finding all of them again, and ending them."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ckptscope.checkpoint.host import procfs

MARK = "CKPTSCOPE_SERVER"  # a variable that every process of one server inherits

_POLL_S = 0.01
# The program runs only once we have said so. If we die first, the read fails and nothing starts.
_GATE = ("/bin/sh", "-c", 'read -r _ && exec "$@" </dev/null', "sh")

Members = dict[int, int]  # pids, each with its start time


def spawn(
    words: Sequence[str],
    env: Mapping[str, str],
    cwd: str,
    output: BinaryIO,
    note: Callable[[int], None],
) -> subprocess.Popen[bytes]:
    """Start the program in a session of its own, once `note` has been given its pid."""
    child = subprocess.Popen(
        [*_GATE, *words],
        env=env,
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    assert child.stdin
    with child.stdin:
        note(child.pid)
        child.stdin.write(b"\n")
    return child


def outputs(pid: int) -> Iterator[str]:
    """Yield what the process's stdout and stderr are."""
    for fd in (1, 2):
        with suppress(OSError):
            yield os.readlink(f"/proc/{pid}/fd/{fd}")


def remains(pid: int, started: int) -> bool:
    """Return whether it still holds anything. Its first thread may be dead before the others."""
    if not (found := procfs.stat(pid)) or found.started != started:
        return False
    return found.state not in "ZX" or len(procfs.numbered(f"/proc/{pid}/task")) > 1


class Family(NamedTuple):
    """What a server's processes are known by. A worker may leave its session and its tree, and one
    from a snapshot has another's variables, but hardly any loses every sign."""

    pid: int | None
    started: int
    log: Path | None
    mark: str | None

    def members(self) -> Members:
        stats = {pid: found for pid in procfs.numbered("/proc") if (found := procfs.stat(pid))}
        root = stats.get(self.pid or 0)
        # If the number is somebody else's now, nothing is left of the session.
        leader = None if root and root.started != self.started else self.pid
        children: dict[int, list[int]] = {}
        family = []
        for pid, found in stats.items():
            children.setdefault(found.parent, []).append(pid)
            if pid == leader or (pid != os.getpid() and self._has_sign(pid, leader)):
                family.append(pid)
        for pid in family:
            family += children.pop(pid, [])
        return {pid: stats[pid].started for pid in family}

    def _has_sign(self, pid: int, leader: int | None) -> bool:
        with suppress(OSError):
            if os.getsid(pid) == leader:
                return True
        if self.log and str(self.log) in outputs(pid):
            return True
        return bool(self.mark) and procfs.variable(pid, MARK) == self.mark


def send(members: Members, *signals: signal.Signals) -> None:
    for pid, started in members.items():
        with suppress(OSError):
            for number in signals if remains(pid, started) else ():
                os.kill(pid, number)


def await_end(members: Members, give_up: Callable[[], bool]) -> Members:
    """Wait for the processes to end, and return those that have not."""
    while (members := {p: s for p, s in members.items() if remains(p, s)}) and not give_up():
        time.sleep(_POLL_S)
    return members


def kill(family: Family, known: Members, give_up: Callable[[], bool]) -> Members:
    """Kill them all, and whatever they fork meanwhile. Return those that would not die."""
    while members := {p: s for p, s in (known | family.members()).items() if remains(p, s)}:
        send(members, signal.SIGKILL)
        if left := await_end(members, give_up):
            return left
    return {}
