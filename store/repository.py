"""What a store's folder and a remote have in common, and copying a snapshot between two of them.

A snapshot travels as blobs, which are written in any order, and an index, which is written last.
So a reader never sees half of one, and a copy that was cut short goes on where it stopped.
"""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import attrgetter
from typing import NamedTuple, Protocol

from ckptscope.checkpoint.errors import Damaged, Exists, Refused
from ckptscope.store import formats, record
from ckptscope.store.formats import Chunk
from ckptscope.store.progress import Progress, in_parallel
from ckptscope.store.record import PIECE

_IN_FLIGHT = 32  # enough to fill a fast link to a server that is 20 ms away


class Piece(NamedTuple):
    """A stretch of one of the files in a snapshot's folder."""

    part: str
    offset: int
    file_bytes: int
    crc: int


Blob = Chunk | Piece


class Index(NamedTuple):
    """The content of two sealed files, from which all the rest of a snapshot is found."""

    record: bytes
    key: bytes  # of the store that it comes from; empty if that has none

    @property
    def id(self) -> str:
        return hashlib.sha256(self.record).hexdigest()[:32]


class Source(Protocol):
    """One snapshot that is being read."""

    index: Index

    def read(self, blob: Blob) -> memoryview:
        """Return the blob, which has been checked. Several threads call this at once."""


class Sink(Protocol):
    """One snapshot that is being written. Several threads call `has` and `write` at once."""

    def has(self, blob: Blob) -> bool: ...

    def write(self, blob: Blob, content: memoryview) -> None: ...

    def publish(self, replace: bool) -> None:
        """Give the snapshot its name in one step."""


class Repository(Protocol):
    """A place that keeps snapshots. `str` gives its path or its URL."""

    def names(self) -> list[str]: ...

    def index(self, name: str) -> Index | None: ...

    def source(self, name: str) -> AbstractContextManager[Source]: ...

    def sink(self, name: str, index: Index) -> AbstractContextManager[Sink]: ...


class Transfer(NamedTuple):
    """What a push or a pull did."""

    name: str
    copied_bytes: int
    found_bytes: int  # that the other side had already


def check(content: memoryview, blob: Blob, origin: formats.Origin) -> memoryview:
    """Return the content, or raise `Damaged` unless it is that blob's."""
    if isinstance(blob, Chunk):
        formats.check_chunk(content, blob, origin)
    elif len(content) != blob.file_bytes or zlib.crc32(content) != blob.crc:
        raise formats.damage(origin, "is damaged")
    return content


def pieces(part: record.File) -> Iterator[Piece]:
    for offset, crc in zip(range(0, part.size, PIECE), part.crcs, strict=True):
        yield Piece(part.path, offset, min(PIECE, part.size - offset), crc)


def taken(repository: Repository, name: str) -> Refused:
    return Exists(
        f"{repository} has another snapshot {name} already. Choose another name, or replace it.",
        options=["replace"],
    )


def holds(repository: Repository, name: str, index: Index) -> bool:
    """Return whether that name stands for this very snapshot there."""
    with suppress(Damaged):
        return (there := repository.index(name)) is not None and there.id == index.id
    return False


def read_part(source: Source, part: record.File) -> memoryview:
    return memoryview(b"".join(map(source.read, pieces(part))))


class Copy:
    """One snapshot on its way from a source to a sink."""

    def __init__(self, name: str, source: Source, sink: Sink) -> None:
        self._name, self._source, self.sink = name, source, sink
        self._copied = self._found = 0
        found = record.decode(memoryview(source.index.record), f"The record of {name}")
        self.pieces = [piece for part in found.parts for piece in pieces(part)]
        manifests, chunks = {member.manifest for member in found.members}, list[Chunk]()
        for part in (part for part in found.parts if part.path in manifests):
            content = read_part(source, part)
            chunks += formats.decode_manifest(content, f"{part.path} of {name}").chunks
        self.chunks = [*dict.fromkeys(chunks)]

    def _send_one(self, blob: Blob) -> int:
        if self.sink.has(blob):
            return 0
        self.sink.write(blob, self._source.read(blob))
        return blob.file_bytes

    def send(self, blobs: Sequence[Blob], step: str, progress: Progress) -> None:
        """Copy those that the sink lacks."""
        length = attrgetter("file_bytes")
        copied = sum(in_parallel(self._send_one, blobs, length, step, progress, _IN_FLIGHT))
        self._copied += copied
        self._found += sum(map(length, blobs)) - copied

    def publish(self, replace: bool) -> Transfer:
        self.sink.publish(replace)
        return Transfer(self._name, self._copied, self._found)


@contextmanager
def copying(name: str, origin: Repository, target: Repository, replace: bool) -> Iterator[Copy]:
    with origin.source(name) as source:
        if not replace and (there := target.index(name)) and there.id != source.index.id:
            raise taken(target, name)
        with target.sink(name, source.index) as sink:
            yield Copy(name, source, sink)


def copy(
    name: str, origin: Repository, target: Repository, replace: bool, step: str, progress: Progress
) -> Transfer:
    """Copy what the target lacks of the snapshot, and then publish it there."""
    with copying(name, origin, target, replace) as whole:
        whole.send([*whole.pieces, *whole.chunks], step, progress)
        return whole.publish(replace)
