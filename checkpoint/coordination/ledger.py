"""What one user's ckptscope commands tell each other, in a private folder.

A record says what a checkpointed process held. A claim says what a step in flight will take.
Without a usable folder there are neither, and the checks fall back on estimates.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.pipe import GiveUp
from ckptscope.checkpoint.errors import Busy, NoProcess, NotCuda
from ckptscope.checkpoint.host import locks, procfs
from ckptscope.checkpoint.host.folders import runtime_folder
from ckptscope.errors import Error, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_VERSION = 2
_PROBE_S = 0.05
_TURN_PATIENCE_S = 30.0
CLAIM_PATIENCE_S = 120.0  # how long anybody waits for a claim to end


def _load(path: str) -> dict[str, Any] | None:
    with suppress(ValueError):
        found = json.loads(procfs.read(path))
        if isinstance(found, dict) and found.get("version") == _VERSION:
            return found
    return None


def _dump(content: Mapping[str, object]) -> str:
    return json.dumps({"version": _VERSION, **content})


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _record_path(client: Client) -> str:
    folder = runtime_folder()
    name = f"{procfs.pid_namespace()}-{client.pid}-{client.started}.record"
    return f"{folder}/{name}" if folder else ""


def _prune(folder: str) -> None:
    for name in os.listdir(folder):
        match name.removesuffix(".record").split("-"):
            case [namespace, pid, started] if namespace == str(procfs.pid_namespace()):
                found = procfs.stat(int(pid))
                if not found or str(found.started) != started:
                    os.unlink(f"{folder}/{name}")


def remember(client: Client, record: Mapping[str, object]) -> None:
    path = _record_path(client)
    with suppress(OSError, ValueError):
        with open(path, "w") as file:
            file.write(_dump(record))
        _prune(os.path.dirname(path))


def recall(client: Client) -> dict[str, Any] | None:
    return _load(_record_path(client))


def forget(client: Client) -> None:
    _remove(_record_path(client))


def _is_still_at_work(identity: Sequence[Any]) -> bool:
    """Return whether a process may be in a step. The driver answers no query during one."""
    try:
        client = Client.identified(*identity)
        return client.state(client.when_busy(time.monotonic() + _PROBE_S)).is_passing
    except (NoProcess, NotCuda, UsageError, TypeError):
        return False
    except Error:
        return True


def _live_amounts(path: str) -> dict[str, int]:
    """Return what a claim holds, or remove it if its work is over. A broken one holds nothing."""
    found = _load(path) or {}
    amounts, members = found.get("bytes"), found.get("members")
    if not isinstance(amounts, dict) or not all(isinstance(n, int) for n in amounts.values()):
        amounts = {}
    with open(path) as file:
        if not locks.try_lock(file.fileno(), shared=True):
            return amounts
    # Its client was killed, and the driver goes on without it.
    if isinstance(members, list) and found.get("namespace") == procfs.pid_namespace():
        is_live = any(map(_is_still_at_work, members))
    else:  # we cannot ask its processes
        is_live = time.time() - os.stat(path).st_mtime < CLAIM_PATIENCE_S
    if amounts and is_live:
        return amounts
    os.unlink(path)
    return {}


def _take_turn(fd: int, give_up: GiveUp | None) -> None:
    """A turn lasts milliseconds, unless its client has been stopped, as by Ctrl-Z."""
    deadline = time.monotonic() + _TURN_PATIENCE_S
    if not locks.wait_for_lock(fd, lambda: time.monotonic() > deadline or (give_up and give_up())):
        raise Busy(
            "Another ckptscope client is in the middle of its check for room, and does not go "
            "on. Nothing was changed. If it is stopped, continue it or end it."
        )


@contextmanager
def claims(give_up: GiveUp | None = None) -> Iterator[Counter[str]]:
    """The bytes claimed of each GPU, limit and disk. Nobody else adds a claim meanwhile."""
    claimed: Counter[str] = Counter()
    with ExitStack() as stack:
        if folder := runtime_folder():
            fd = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, fd)
            stack.callback(locks.unlock, fd)
            _take_turn(fd, give_up)
            for path in (f"{folder}/{n}" for n in os.listdir(folder) if n.endswith(".claim")):
                with suppress(FileNotFoundError, IsADirectoryError, PermissionError):
                    claimed.update(_live_amounts(path))
        yield claimed


@contextmanager
def claim(amounts: Mapping[str, int], clients: Sequence[Client]) -> Iterator[None]:
    """Enter this inside `claims`, and leave it when the `clients` have taken their step."""
    with ExitStack() as stack:
        with suppress(OSError):
            if amounts and (folder := runtime_folder()):
                path = f"{folder}/{os.urandom(8).hex()}.claim"
                file = stack.enter_context(open(path, "x"))
                stack.callback(_remove, path)
                fcntl.flock(file, fcntl.LOCK_EX)
                members = [client.identity for client in clients]
                found = {"bytes": amounts, "members": members, "namespace": procfs.pid_namespace()}
                os.write(file.fileno(), _dump(found).encode())
        yield
