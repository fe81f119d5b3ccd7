"""A server's process tree: starting it so that it is never unrecorded, and ending it."""

import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ckptscope.checkpoint.host import procfs
from ckptscope.errors import Error
from ckptscope.serving.machine.records import Record
from ckptscope.text import MIB, printable

# Below the kernel's ephemeral range, so that no outgoing connection takes a port during a start.
_PORTS = range(20000, 32000)
_POLL_S = 0.01
_KILL_PATIENCE_S = 60  # the kernel takes seconds to free a large process
_LARGEST_LOG = 16 * MIB
# The program runs only once we have said so. If we die first, the read fails and nothing starts.
_GATE = ("/bin/sh", "-c", 'read -r _ && exec "$@" </dev/null', "sh")

_ports_given: dict[int, object] = {}


def take_port(port: int | None = None) -> int:
    """Set aside that port, or a free one, until `release_port`."""
    for candidate in [port] if port else random.SystemRandom().sample(_PORTS, 200):
        with suppress(OSError), socket.socket() as trial:
            if not port:
                trial.bind(("127.0.0.1", candidate))
            if _ports_given.setdefault(candidate, trial) is trial or port:
                return candidate
    raise Error(f"No port from {_PORTS.start} to {_PORTS.stop} is free.")


def release_port(port: int) -> None:
    _ports_given.pop(port, None)


def spawn(
    words: Sequence[str], env: Mapping[str, str], cwd: str, log: Path, note: Callable[[int], None]
) -> subprocess.Popen[bytes]:
    """Start the program in a session of its own, once `note` has been given its pid."""
    with log.open("ab") as output:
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


def _family(record: Record) -> dict[int, int]:
    """The living processes of the server's session and tree, with their start times."""
    root = procfs.stat(record.pid)
    if root and root.started != record.started:
        return {}  # the number is somebody else's now, so nothing is left of the session
    members = set(procfs.descendants(record.pid)) if root else set()
    for pid in procfs.numbered("/proc"):
        with suppress(OSError):
            if pid == record.pid or os.getsid(pid) == record.pid:
                members.add(pid)
    return {pid: found.started for pid in members if (found := procfs.stat(pid))}


def _remains(pid: int, started: int) -> bool:
    """Whether the process still holds anything. Its first thread may be dead before the others."""
    if not (found := procfs.stat(pid)) or found.started != started:
        return False
    return found.state not in "ZX" or len(procfs.numbered(f"/proc/{pid}/task")) > 1


def end(record: Record, grace_s: float) -> None:
    """End the server and all its children, asking first if there is any grace."""
    family: dict[int, int] = {}
    for number, patience_s in ((signal.SIGTERM, grace_s), (signal.SIGKILL, _KILL_PATIENCE_S)):
        family |= _family(record)
        for pid, started in family.items() if patience_s else ():
            with suppress(OSError):
                if _remains(pid, started):
                    os.kill(pid, number)
        deadline = time.monotonic() + patience_s
        while any(map(_remains, family, family.values())) and time.monotonic() < deadline:
            time.sleep(_POLL_S)


def last_words(log: Path, start: int) -> str:
    """Return the last lines that were written to the log after that offset."""
    with suppress(OSError), log.open("rb") as file:
        length = file.seek(0, os.SEEK_END)
        file.seek(max(start if start <= length else 0, length - 600))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
        return printable(" | ".join(line.strip() for line in lines[-4:]))
    return ""


def trim_log(log: Path) -> None:
    """Keep a log that has grown large as NAME.1, and start it afresh."""
    with suppress(OSError):
        if log.stat().st_size > _LARGEST_LOG:
            with log.open("rb+") as file:
                file.seek(-_LARGEST_LOG, os.SEEK_END)
                log.with_suffix(".log.1").write_bytes(file.read(2 * _LARGEST_LOG))
                file.truncate(0)
