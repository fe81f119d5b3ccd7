"""Folders that both we and another process can use, across users and mount namespaces."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.host import procfs
from ckptscope.errors import Error

_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm")


class SharedFolder(NamedTuple):
    ours: Path
    theirs: str


def _user(pid: int) -> int:
    return int(procfs.status(pid).get("Uid", "0").split()[-1])


def sees_our_files(pid: int) -> bool:
    return (
        _user(pid) == os.geteuid()
        and os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt")
        and os.path.samefile(f"/proc/{pid}/root", "/")
    )


def open_folder(pid: int, theirs: str, stack: ExitStack) -> Path:
    """Our name for one of its folders, good until `stack` closes even if the process dies.

    Links are not followed: one that it made would lead into our files, not its own.
    """
    fd = os.open(f"/proc/{pid}/root", os.O_PATH)
    stack.callback(os.close, fd)
    for name in Path(theirs).parts[1:]:
        fd = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
        stack.callback(os.close, fd)
    return Path(f"/proc/self/fd/{fd}")


def new_folder(
    pid: int, files: Mapping[str, bytes], stack: ExitStack, executable: bool = False
) -> SharedFolder:
    """A private folder in the process's scratch space that holds `files` and belongs to it."""
    for scratch in _SCRATCH:
        with suppress(OSError):
            parent = open_folder(pid, scratch, stack)
            if executable and os.statvfs(parent).f_flag & os.ST_NOEXEC:
                continue
            folder = Path(tempfile.mkdtemp(prefix="ckptscope-", dir=parent))
            for name, content in files.items():
                (folder / name).write_bytes(content)
                os.chown(folder / name, _user(pid), -1)
            os.chown(folder, _user(pid), -1, follow_symlinks=False)
            return SharedFolder(parent / folder.name, f"{scratch}/{folder.name}")
    raise Error(
        f"Process {pid} has no folder among {', '.join(_SCRATCH)} that we can write to"
        f"{' and it can load code from' if executable else ''}. Mount one, or run as root."
    )
