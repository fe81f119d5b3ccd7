"""What a snapshot says about itself: JSON in a sealed file."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

from ckptscope.snapshots import formats

FILE_NAME = "record"
_PART_NAME = re.compile(r"[\w-][\w.-]*", re.ASCII)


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
    crcs: list[int]  # one for each `checksums.PIECE` bytes


class Member(NamedTuple):
    """A CUDA process."""

    pid: int
    manifest: str  # the name of that part; empty if its image is in CRIU's files


class Record(NamedTuple):
    created: int
    command: list[str]
    pid: int  # of the tree's root
    members: list[Member]
    machine: Machine
    ports: list[int]
    parts: list[File]  # the files beside this one, by name
    needs: list[File]  # the files outside the store that must not have changed
    logs: list[str]  # the files that the program only appends to
    shared: dict[str, str]  # the parts that hold shared memory, by the path that it had


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return {name: _plain(field) for name, field in value._asdict().items()}  # type: ignore[attr-defined]
    return [*map(_plain, value)] if isinstance(value, list) else value


def _typed(kind: Any, value: Any) -> Any:
    """Return the JSON value as that type, or raise `ValueError`. Unknown keys are ignored."""
    origin, is_ours = get_origin(kind), hasattr(kind, "_fields")
    if type(value) is not (dict if is_ours else origin or kind):
        raise ValueError
    if is_ours:
        return kind(*(_typed(of, value.get(name)) for name, of in kind.__annotations__.items()))
    if origin is dict:
        return {_typed(str, key): _typed(get_args(kind)[1], each) for key, each in value.items()}
    if origin is list:
        return [_typed(get_args(kind)[0], each) for each in value]
    if (isinstance(value, int) and abs(value) >> 63) or (kind is str and "\0" in value):
        raise ValueError
    return value


def encode(record: Record) -> bytes:
    return formats.sealed(formats.RECORD_MAGIC, json.dumps(_plain(record)).encode() + b"\n")


def read(folder: Path) -> Record:
    """Return the record of the snapshot in `folder`."""
    path = folder / FILE_NAME
    body = formats.read_sealed(path, formats.RECORD_MAGIC)
    try:
        record: Record = _typed(Record, json.loads(bytes(body)))
    except (ValueError, RecursionError):
        raise formats.damage(path, "is damaged") from None
    parts = {part.path for part in record.parts}
    named = {*record.shared.values(), *(m.manifest for m in record.members if m.manifest)}
    if not named <= parts or not all(map(_PART_NAME.fullmatch, parts)):
        raise formats.damage(path, "is damaged")
    return record
