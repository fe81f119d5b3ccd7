"""Temporary folders that do not stay for good when their maker is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = "ckptscope-work-"


def _lock(stack: ExitStack, path: str | Path) -> int:
    stack.callback(os.close, fd := os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return fd


def collect() -> None:
    """Remove this user's folders whose makers have died."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), ExitStack() as stack:
            if path.lstat().st_uid == os.geteuid():
                _lock(stack, path)
                shutil.rmtree(path)


@contextmanager
def folder() -> Iterator[Path]:
    """Give a new private folder. It gets the name that `collect` looks for once it is locked."""
    collect()
    with ExitStack() as stack:
        path = Path(tempfile.mkdtemp(prefix="ckptscope-new-"))
        with suppress(OSError):  # a file system without locks: then it is never collected
            _lock(stack, path)
            path = path.rename(path.with_name(f"{_PREFIX}{os.urandom(8).hex()}"))
        stack.callback(shutil.rmtree, path, ignore_errors=True)
        yield path
