"""Check what a store holds, and remove what nothing needs."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.errors import Busy, Refused
from ckptscope.errors import Error
from ckptscope.snapshots import checksums, formats, record
from ckptscope.snapshots.folder import Folder, names_in, sync
from ckptscope.snapshots.formats import Chunk
from ckptscope.snapshots.progress import Progress, in_parallel

_CHUNK_FILE = re.compile(r"[0-9a-f]{64}\.(raw|packed)")
_DRAFT_FILE = re.compile(r"[0-9a-f]{16}")


class Problem(NamedTuple):
    name: str  # of the snapshot or the pin that it spoils
    message: str


def chunks_of(place: Path, found: record.Record) -> list[Chunk]:
    """Return each chunk of the snapshot at `place` once, in about the order of a restore."""
    manifests = (formats.read_manifest(place / m.manifest) for m in found.members if m.manifest)
    return [*dict.fromkeys(chunk for manifest in manifests for chunk in manifest.chunks)]


def _pinned(folder: Folder, name: str) -> list[Chunk]:
    try:
        return formats.read_manifest(folder.images / name).chunks
    except Refused:
        if os.path.lexists(folder.images / name):
            raise
        return []  # its process has just resumed


def _complaint(check: Callable[[], None]) -> str | None:
    try:
        check()
    except Refused as error:
        return str(error)
    except OSError as error:
        return f"{error}."
    return None


def _examine(folder: Folder, name: str, progress: Progress) -> tuple[list[Refused], list[Chunk]]:
    """Return what is wrong with the snapshot's own files, and its chunks as far as is known."""
    place = folder.place_of(name)
    found = record.read(place)
    changes: list[Refused] = [*checksums.changes(place, found.parts, f"Checking {name}", progress)]
    try:
        return changes, chunks_of(place, found)
    except Refused as error:
        return [*changes, error], []


def verify(
    folder: Folder, snapshots: Sequence[str], images: Sequence[str], progress: Progress
) -> list[Problem]:
    """Read every file that the snapshots and the pins need, and each only once."""
    problems: list[Problem] = []
    users: dict[Chunk, list[str]] = {}
    for name in (*snapshots, *images):
        try:
            if name in images:
                chunks = _pinned(folder, name)
            else:
                changes, chunks = folder.read_whole(name, partial(_examine, folder, name, progress))
                problems += [Problem(name, str(change)) for change in changes]
            for chunk in chunks:
                users.setdefault(chunk, []).append(name)
            if chunks:
                formats.check_key(folder.key)
        except Error as error:
            if isinstance(error, Busy):
                raise
            if error.code != "not_found":  # or else it has been removed meanwhile
                problems.append(Problem(name, str(error)))
    complaints = in_parallel(
        lambda chunk: _complaint(lambda: formats.check_chunk(folder.chunks, chunk)),
        [*users],
        lambda chunk: chunk.file_bytes,
        "Checking chunks",
        progress,
    )
    for names, complaint in zip(users.values(), complaints, strict=True):
        problems += [Problem(name, complaint) for name in names if complaint]
    return sorted(set(problems))


def _needed(folder: Folder) -> set[str]:
    needed: set[str] = set()
    try:
        for name in folder.image_names():
            needed.update(chunk.name for chunk in _pinned(folder, name))
        for name in folder.snapshot_names():
            place = folder.place_of(name)
            needed.update(chunk.name for chunk in chunks_of(place, record.read(place)))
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


def sweep(folder: Folder, patience_s: float) -> int:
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
