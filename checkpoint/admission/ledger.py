"""What one user's ckptscope commands tell each other, in a private folder.

A record says what a checkpointed process held. A claim says what a restore in flight will take.
Without a usable folder there are neither, and the checks fall back on estimates.
"""

import fcntl
import json
import os
import stat
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import procfs

VARIABLE = "CKPTSCOPE_RUNTIME_DIR"
_VERSION = 2
_PARENTS = ("/tmp", "/dev/shm")  # not $TMPDIR: every command must find the same folder
_ORPHAN_S = 10.0  # the driver goes on with the restore of a client that was killed


def _folder() -> str | None:
    for parent in filter(None, (os.environ.get(VARIABLE), *_PARENTS)):
        folder = f"{parent}/ckptscope-{os.geteuid()}"
        with suppress(OSError):
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            found = os.lstat(folder)
            if found.st_uid == os.geteuid() and found.st_mode & ~0o7000 == stat.S_IFDIR | 0o700:
                return folder
    return None


def _load(path: str) -> dict[str, Any] | None:
    with suppress(ValueError):
        found = json.loads(procfs.read(path))
        if isinstance(found, dict) and found.get("version") == _VERSION:
            return found
    return None


def _dump(content: Mapping[str, object]) -> str:
    return json.dumps({"version": _VERSION, **content})


def _record_path(client: Client) -> str:
    folder = _folder()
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
    with suppress(OSError):
        os.unlink(_record_path(client))


def _is_live(path: str) -> bool:
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    if time.time() - os.stat(path).st_mtime < _ORPHAN_S:
        return True
    os.unlink(path)
    return False


@contextmanager
def claims() -> Iterator[Counter[str]]:
    """Bytes claimed on each GPU, by UUID. Nobody else adds a claim during the block."""
    claimed: Counter[str] = Counter()
    with ExitStack() as stack:
        if folder := _folder():
            fd = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX)
            for path in (f"{folder}/{n}" for n in os.listdir(folder) if n.endswith(".claim")):
                with suppress(OSError):
                    if _is_live(path) and (found := _load(path)):
                        claimed.update(found["bytes"])
        yield claimed


@contextmanager
def claim(amounts: Mapping[str, int]) -> Iterator[None]:
    """Enter this inside `claims`, and leave it when the restore is over."""
    with ExitStack() as stack:
        with suppress(OSError):
            if amounts and (folder := _folder()):
                path = f"{folder}/{os.urandom(8).hex()}.claim"
                file = stack.enter_context(open(path, "x"))
                stack.callback(os.unlink, path)
                fcntl.flock(file, fcntl.LOCK_EX)
                os.write(file.fileno(), _dump({"bytes": amounts}).encode())
        yield
