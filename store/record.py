"""What a snapshot says about itself: JSON in a sealed file."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

from ckptscope.store import formats

FILE_NAME = "record"
_PART_NAME = re.compile(r"[\w-][\w.-]*", re.ASCII)
PIECE = 16 << 20  # a file has a checksum for each, so that threads can share a large one


class Gpu(NamedTuple):
    uuid: str
    name: str
    held_bytes: int  # 0 if the snapshot does not use it


class Machine(NamedTuple):
    architecture: str
    cpu_features: list[str]
    driver: str  # empty if it is unknown
    gpus: list[Gpu]


class File(NamedTuple):
    path: str
    size: int
    modified_ns: int
    crcs: list[int]  # one for each `PIECE` bytes
    stamp: str = ""  # its inode and the time of its last change, which no program can set


class Member(NamedTuple):
    """A CUDA process."""

    pid: int
    manifest: str  # the name of that part; empty if its image is in CRIU's files


class OwnFile(NamedTuple):
    """A file of which no two replicas may have the same."""

    path: str
    part: str  # with its content
    mode: int
    user: int
    group: int


class Record(NamedTuple):
    """The fields with a default may be absent from a stored record."""

    created: int
    command: list[str]
    pid: int  # of the tree's root
    members: list[Member]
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


def _typed(kind: Any, value: Any) -> Any:
    """Return the JSON value as that type, or raise `ValueError`. Unknown keys are ignored."""
    origin, is_ours = get_origin(kind), hasattr(kind, "_fields")
    expected: Any = dict if is_ours else list if origin is Sequence else origin or kind
    if type(value) is not expected:
        raise ValueError
    if is_ours:
        fields = kind.__annotations__.items()
        wanted = (
            (name, of) for name, of in fields if name in value or name not in kind._field_defaults
        )
        return kind(**{name: _typed(of, value.get(name)) for name, of in wanted})
    if origin is dict:
        return {_typed(str, key): _typed(get_args(kind)[1], each) for key, each in value.items()}
    if origin in (list, Sequence):
        items = [_typed(get_args(kind)[0], each) for each in value]
        return items if origin is list else tuple(items)
    if (isinstance(value, int) and abs(value) >> 63) or (kind is str and "\0" in value):
        raise ValueError
    return value


def encode(record: Record) -> bytes:
    return formats.sealed(formats.RECORD_MAGIC, json.dumps(_plain(record)).encode() + b"\n")


def read(folder: Path) -> Record:
    """Return the record of the snapshot in `folder`."""
    return decode(formats.read_small(folder / FILE_NAME), folder / FILE_NAME)


def decode(content: memoryview, origin: formats.Origin) -> Record:
    body = formats.unsealed(content, formats.RECORD_MAGIC, origin)
    try:
        record: Record = _typed(Record, json.loads(bytes(body)))
    except (ValueError, RecursionError):
        raise formats.damage(origin, "is damaged") from None
    parts = {part.path for part in record.parts}
    named = {*record.shared.values(), *(m.manifest for m in record.members if m.manifest)}
    named |= {file.part for file in record.own}
    are_whole = all(len(part.crcs) == -(-part.size // PIECE) for part in record.parts)
    if not (are_whole and named <= parts and all(map(_PART_NAME.fullmatch, parts))):
        raise formats.damage(origin, "is damaged")
    return record


def chunks_of(place: Path, found: Record) -> list[formats.Chunk]:
    """Return each chunk of the snapshot at `place` once, in about the order of a restore."""
    manifests = (formats.read_manifest(place / m.manifest) for m in found.members if m.manifest)
    return [*dict.fromkeys(chunk for manifest in manifests for chunk in manifest.chunks)]
