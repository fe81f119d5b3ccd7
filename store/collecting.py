"""Remove from a store what nothing needs."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from ckptscope.checkpoint.errors import Refused
from ckptscope.store import pins, record
from ckptscope.store.folder import Folder, names_in, sync

_CHUNK_FILE = re.compile(r"[0-9a-f]{64}\.(raw|packed)")
_DRAFT_FILE = re.compile(r"[0-9a-f]{16}")


def _needed(folder: Folder) -> set[str]:
    needed: set[str] = set()
    try:
        for name in folder.image_names():
            needed.update(chunk.name for chunk in pins.chunks_of(folder, name))
        for name in folder.snapshot_names():
            place = folder.place_of(name)
            needed.update(chunk.name for chunk in record.chunks_of(place, record.read(place)))
    except Refused as error:
        raise type(error)(
            f"{error} So it is unknown which chunks {name} needs, and none was freed. "
            f"Copy that file back, or remove {name} too."
        ) from None
    return needed


def _unlink_all(path: Path, names: Iterable[str]) -> int:
    """Return the bytes that were freed."""
    freed = 0
    with ExitStack() as stack:
        for count, name in enumerate(names):
            if not count:
                fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, fd)
            with suppress(FileNotFoundError, IsADirectoryError):
                size = os.lstat(name, dir_fd=fd).st_size
                os.unlink(name, dir_fd=fd)
                freed += size
    return freed


def collect(folder: Folder, patience_s: float) -> int:
    """Remove all that no manifest names, and return the bytes that were freed.

    `Busy` is raised if writers or starters keep the store in use for `patience_s`.
    """
    with folder.locked(alone=True, patience_s=patience_s):
        freed = _unlink_all(folder.drafts, filter(_DRAFT_FILE.fullmatch, names_in(folder.drafts)))
        for name in folder.draft_names():
            path = folder.snapshots / name
            if path.is_dir() and not path.is_symlink():
                freed += sum(file.lstat().st_size for file in path.iterdir())
                shutil.rmtree(path)
            else:
                path.unlink()
        needed = _needed(folder)
        if folder.images.is_dir():
            sync(folder.images)  # or a crash could bring back a pin whose chunks are gone
        stored = filter(_CHUNK_FILE.fullmatch, names_in(folder.chunks))
        return freed + _unlink_all(folder.chunks, (name for name in stored if name not in needed))
