"""What a snapshot says about itself: JSON in a sealed file."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

from ckptscope.store import formats

FILE_NAME = "record"
_PART_NAME = re.compile(r"[\w-][\w.-]*", re.ASCII)
PIECE = 16 << 20  # a file has a checksum for each, so that threads can share a large one


class SavedGpu(NamedTuple):
    uuid: str
    name: str
    held_bytes: int  # 0 if the snapshot does not use it


class Machine(NamedTuple):
    architecture: str
    cpu_features: list[str]
    driver: str  # empty if it is unknown
    gpus: list[SavedGpu]


class File(NamedTuple):
    path: str
    size: int
    modified_ns: int
    crcs: list[int]  # one for each `PIECE` bytes
    stamp: str = ""  # its inode and the time of its last change, which no program can set


class SavedProcess(NamedTuple):
    """A CUDA process."""

    pid: int
    manifest: str  # the name of that part; empty if its image is in CRIU's files
    has_image: bool = True  # a process without a context has none


class OwnFile(NamedTuple):
    """A file of which no two replicas may have the same."""

    path: str
    part: str  # with its content
    mode: int
    user: int
    group: int


class SnapshotRecord(NamedTuple):
    """The fields with a default may be absent from a stored record."""

    created: int
    command: list[str]
    pid: int  # of the tree's root
    members: list[SavedProcess]
    machine: Machine
    ports: list[int]
    parts: list[File]  # the files beside this one, by name
    needs: list[File]  # the files outside the store that must not have changed
    logs: list[str]  # the files that the program only appends to
    shared: dict[str, str]  # the parts that hold shared memory without a name, by its last path
    own: Sequence[OwnFile] = ()
    sole: Sequence[str] = ()  # what it writes to or locks, and replicas get no copy of
    follows_routes: bool = False  # its shims lead it to listeners that were moved
    notes: Sequence[str] = ()  # what the save could not do


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _plain(field) for name, field in value._asdict().items()}
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value


_Reader = Callable[[Any], Any]


def _exactly(kind: Any, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError
    if (isinstance(value, int) and abs(value) >> 63) or (isinstance(value, str) and "\0" in value):
        raise ValueError
    return value


@cache
def _reader(kind: Any) -> _Reader:
    """Return what gives JSON that type, or raises `ValueError`. Unknown keys are ignored."""
    origin, inner = get_origin(kind), [*map(_reader, get_args(kind))]
    if hasattr(kind, "_fields"):
        fields = {name: _reader(of) for name, of in kind.__annotations__.items()}

        def read_fields(value: Any) -> Any:
            given = _exactly(dict, value)
            wanted = (name for name in fields if name in given or name not in kind._field_defaults)
            return kind(**{name: fields[name](given.get(name)) for name in wanted})

        return read_fields
    if origin is dict:
        return lambda value: {inner[0](k): inner[1](v) for k, v in _exactly(dict, value).items()}
    if origin in (list, Sequence):
        container = list if origin is list else tuple
        return lambda value: container(map(inner[0], _exactly(list, value)))
    return partial(_exactly, kind)


def encode(record: SnapshotRecord) -> bytes:
    return formats.sealed(formats.RECORD_MAGIC, json.dumps(_plain(record)).encode() + b"\n")


def read(folder: Path) -> SnapshotRecord:
    """Return the record of the snapshot in `folder`."""
    return decode(formats.read_small(folder / FILE_NAME), folder / FILE_NAME)


def decode(content: memoryview, origin: formats.Origin) -> SnapshotRecord:
    body = formats.unsealed(content, formats.RECORD_MAGIC, origin)
    try:
        record: SnapshotRecord = _reader(SnapshotRecord)(json.loads(bytes(body)))
    except (ValueError, RecursionError):
        raise formats.damage(origin, "is damaged") from None
    parts = {part.path for part in record.parts}
    named = {*record.shared.values(), *(m.manifest for m in record.members if m.manifest)}
    named |= {file.part for file in record.own}
    are_whole = all(len(part.crcs) == -(-part.size // PIECE) for part in record.parts)
    if not (are_whole and named <= parts and all(map(_PART_NAME.fullmatch, parts))):
        raise formats.damage(origin, "is damaged")
    return record


def chunks_of(place: Path, found: SnapshotRecord) -> list[formats.Chunk]:
    """Return each chunk of the snapshot at `place` once, in about the order of a restore."""
    manifests = (formats.read_manifest(place / m.manifest) for m in found.members if m.manifest)
    return [*dict.fromkeys(chunk for manifest in manifests for chunk in manifest.chunks)]
