"""Put any number of records in order of their start, in bounded memory."""

import heapq
import marshal
import zlib
from collections.abc import Iterator
from dataclasses import fields
from operator import attrgetter
from typing import IO

from ckptscope.tracer.capture.records import Record

CHUNK_BYTES = 48 << 20
_BATCH_BYTES = 256 << 10
_START = attrgetter("start_ns")
_VALUES = attrgetter(*(field.name for field in fields(Record)))


def _weight(record: Record) -> int:
    return 600 + len(record.path) + sum(100 + len(part) for part in record.parts.values())


class Sorter:
    """A merge sort through `scratch`. Records that start together keep their order."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._chunk: list[Record] = []
        self._held = 0
        self._runs: list[list[tuple[int, int]]] = []  # offset and length of each batch
        self._latest = 0

    def add(self, record: Record) -> None:
        self._chunk.append(record)
        self._held += _weight(record)
        if self._held >= CHUNK_BYTES:
            self._spill()

    def _spill(self) -> None:
        self._chunk.sort(key=_START)
        if not self._runs or self._chunk[0].start_ns < self._latest:
            self._runs.append([])
        self._latest = self._chunk[-1].start_ns
        batch, held = [], 0
        for record in self._chunk:
            batch.append(_VALUES(record))
            held += _weight(record)
            if held >= _BATCH_BYTES or record is self._chunk[-1]:
                packed = zlib.compress(marshal.dumps(batch), 1)
                self._runs[-1].append((self._scratch.tell(), len(packed)))
                self._scratch.write(packed)
                batch, held = [], 0
        self._chunk, self._held = [], 0

    def _read(self, run: list[tuple[int, int]]) -> Iterator[Record]:
        for offset, length in run:
            self._scratch.seek(offset)
            for values in marshal.loads(zlib.decompress(self._scratch.read(length))):
                yield Record(*values)

    def ordered(self) -> Iterator[Record]:
        self._chunk.sort(key=_START)
        return heapq.merge(*map(self._read, self._runs), self._chunk, key=_START)
