"""Decode each distinct call once. Cycles repeat, and so do most of a large capture's calls."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt

from ckptscope.decoders.call import Call
from ckptscope.decoders.stream import Decoder, context_rows, expected_mmap
from ckptscope.nvheaders.table import Table
from ckptscope.tracer.capture.reader import Block
from ckptscope.tracer.capture.records import ROW, Kind, record_of

_Result = TypeVar("_Result")
_MOST_BYTES = 48 << 20  # of calls that are remembered
_OVERHEAD_BYTES = 400  # of remembering one
_IOCTL, _MMAP, _READ, _WRITE = map(int, (Kind.IOCTL, Kind.MMAP, Kind.READ, Kind.WRITE))


@contextmanager
def paused_collector() -> Iterator[None]:
    """Spare a block that makes millions of lasting objects the search for garbage among them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Distinct(Generic[_Result]):
    """Applies a function to the calls of one capture, and reuses its results.

    The function is given a call without its times and its phase, and a copy without its address.
    """

    def __init__(self, table: Table, function: Callable[[Call], _Result]) -> None:
        self._decoder, self._function = Decoder(table), function
        self._known: dict[tuple[bytes, object], tuple[_Result, Any]] = {}
        self._held_bytes = 0

    def _learn(self, block: Block, row: np.void, parts: bytes) -> tuple[_Result, Any]:
        call = self._decoder.decode(record_of(row, block.paths[row["path"]], parts))
        self._held_bytes += len(parts) + _OVERHEAD_BYTES
        return self._function(call), expected_mmap(call)

    def of(self, block: Block, picked: npt.NDArray[np.bool_]) -> list[_Result]:
        """Return the result for each picked row. It must be given every block, in order."""
        if self._held_bytes > _MOST_BYTES:
            self._known.clear()
            self._held_bytes = 0
        needed = picked | context_rows(block.rows)
        rows = block.rows[needed]
        rows["start_ns"] = rows["end_ns"] = 0
        rows["addr"][rows["kind"] == Kind.COPY] = 0
        ends = np.cumsum(block.rows["size"], dtype=np.int64)[needed]
        columns = rows["kind"], rows["pid"], rows["fd"], ends - rows["size"], ends
        shapes = rows.view(f"V{ROW.itemsize}").tolist()
        known, expected, parts = self._known, self._decoder.expected, block.parts
        results: list[_Result] = []
        for shape, kind, pid, fd, start, end in zip(
            shapes, *(column.tolist() for column in columns), strict=True
        ):
            data = parts[start:end]
            key = shape, expected.get((pid, fd)) if kind == _MMAP else data
            if (found := known.get(key)) is None:
                found = self._learn(block, rows[len(results)], data)
                if kind not in (_READ, _WRITE):  # what these mean depends on those before them
                    known[key] = found
            elif kind == _MMAP:
                expected.pop((pid, fd), None)
            elif kind == _IOCTL and found[1]:
                expected[pid, found[1].fd] = found[1]
            results.append(found[0])
        if len(results) == np.count_nonzero(picked):
            return results
        return [results[index] for index in np.flatnonzero(picked[needed]).tolist()]
