"""A server's processes: starting them, and finding all of them again."""

import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.host.killing import Processes

MARK = "CKPTSCOPE_SERVER"  # a variable that every process of one server inherits

# The program runs only once we have said so. If we die first, the read fails and nothing starts.
_GATE = ("/bin/sh", "-c", 'read -r _ && exec "$@" </dev/null', "sh")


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


class Family(NamedTuple):
    """What a server's processes are known by. A worker may leave its session and its tree, and one
    from a snapshot has another's variables, but hardly any loses every sign."""

    pid: int | None
    started: int
    log: Path | None
    mark: str | None

    def members(self) -> Processes:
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
