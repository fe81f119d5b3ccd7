"""A replica's mount namespace: the machine's files, but a /dev/shm and a few files of its own."""

import ctypes
import os
import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

SHARED_MEMORY = "/dev/shm"
MARK = f"{SHARED_MEMORY}/ckptscope-replica"  # holds the replica's id

_Result = TypeVar("_Result")
_CLONE_NEWNS = 0x20000
_NOSUID, _NODEV, _BIND, _RECURSIVE, _SLAVE = 2, 4, 1 << 12, 1 << 14, 1 << 19
_libc = ctypes.CDLL(None, use_errno=True)


def _mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    words = [os.fsencode(word) or None for word in (source, target, kind, options)]
    if _libc.mount(*words[:3], ctypes.c_ulong(flags), words[3]):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), target)


def _unshare() -> bool:
    with suppress(OSError):
        if os.path.isdir(SHARED_MEMORY) and not _libc.unshare(_CLONE_NEWNS):
            _mount("", "/", _RECURSIVE | _SLAVE)  # or our mounts would reach the machine
            return True
    return False


def apart(work: Callable[[bool], _Result]) -> _Result:
    """Call `work` on a thread that has mounts of its own, and whose children inherit them.

    It is told whether that was allowed. If not, it must mount nothing.
    """
    results: list[_Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work(_unshare()))
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        thread.join()
    finally:
        thread.join()  # after Ctrl-C too, since it uses the caller's descriptors
    if errors:
        raise errors[0]
    return results[0]


def are_allowed() -> bool:
    return apart(bool)


def cover(path: str, source: str) -> None:
    """Show `source` at `path`. Only for the `work` of `apart`."""
    _mount(source, path, _BIND | _RECURSIVE)


def renew_shared_memory(kept: Collection[str]) -> None:
    """Mount an empty /dev/shm. Only for the `work` of `apart`.

    The machine's folders there stay in sight, as do the `kept` files: they hold weights or stores.
    """
    with ExitStack() as stack:
        sources = {}
        for entry in os.scandir(SHARED_MEMORY):
            with suppress(OSError):  # it is gone
                if (is_folder := entry.is_dir()) or entry.path in kept:
                    stack.callback(os.close, fd := os.open(entry, os.O_PATH))
                    sources[entry.path] = fd, is_folder
        _mount("shm", SHARED_MEMORY, _NOSUID | _NODEV, "tmpfs", "mode=1777")
        for path, (fd, is_folder) in sources.items():
            Path(path).mkdir() if is_folder else Path(path).touch()
            with suppress(FileNotFoundError):
                cover(path, f"/proc/thread-self/fd/{fd}")


def is_replica(pid: int) -> bool:
    """Return whether the process is in a namespace that a start on this machine has made."""
    with suppress(OSError):
        return (
            not os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt")
            and os.path.samefile(f"/proc/{pid}/ns/user", "/proc/self/ns/user")
            and os.path.samefile(f"/proc/{pid}/root", "/")
            and os.lstat(f"/proc/{pid}/root{MARK}").st_uid == os.geteuid()
        )
    return False
