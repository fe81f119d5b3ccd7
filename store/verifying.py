"""Check what a store holds against its checksums."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ckptscope.checkpoint.errors import Busy, Refused
from ckptscope.errors import Error
from ckptscope.store import checksums, formats, pins, record
from ckptscope.store.folder import Folder
from ckptscope.store.formats import Chunk
from ckptscope.store.progress import Progress, in_parallel


class Problem(NamedTuple):
    name: str  # of the snapshot or the pin that it spoils
    message: str


def _complaint(check: Callable[[], object]) -> str | None:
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
        return changes, record.chunks_of(place, found)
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
                chunks = pins.chunks_of(folder, name)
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
        lambda chunk: _complaint(lambda: folder.check_chunk(chunk)),
        [*users],
        lambda chunk: chunk.file_bytes,
        "Checking chunks",
        progress,
    )
    for names, complaint in zip(users.values(), complaints, strict=True):
        problems += [Problem(name, complaint) for name in names if complaint]
    return sorted(set(problems))
