"""Decode each distinct call once. Cycles repeat, and so do most of a large capture's calls."""

import gc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from ckptscope.decoders.call import DecodedCall
from ckptscope.decoders.stream import Decoder, Mappable, context_rows, expected_mmap
from ckptscope.nvheaders.table import Table
from ckptscope.tracer.capture.reader import Block, CaptureFile
from ckptscope.tracer.capture.records import ROW, Kind, Tag, record_of

_Result = TypeVar("_Result")
_MOST_BYTES = 48 << 20  # of calls that are remembered
_OVERHEAD_BYTES = 400  # of remembering one
_MMAP, _PIPE = Kind.MMAP.value, (Kind.READ.value, Kind.WRITE.value)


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


def read_ahead(capture: CaptureFile) -> Iterator[Block]:
    """Yield the capture's blocks, while another thread unpacks the next one."""
    blocks = capture.blocks()
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, blocks, None)
        while block := coming.result():
            coming = reader.submit(next, blocks, None)
            yield block


class _Known(NamedTuple, Generic[_Result]):
    parts: bytes
    result: _Result
    mappable: Mappable | None


class Distinct(Generic[_Result]):
    """Applies a function to the calls of one capture, and reuses its results.

    The function is given a call without its times, its phase and its data's earlier values, and a
    copy without its address.
    Pipe messages are decoded in their context only `with_pipe`.
    """

    def __init__(
        self, table: Table, function: Callable[[DecodedCall], _Result], with_pipe: bool = False
    ) -> None:
        self._decoder, self._function, self._with_pipe = Decoder(table), function, with_pipe
        self._known: dict[object, _Known[_Result]] = {}
        self._held_bytes = 0

    def _learn(self, block: Block, row: np.void, parts: bytes) -> _Known[_Result]:
        record = record_of(row, block.paths[row["path"]], parts)
        for before in (Tag.ARG_IN.value, Tag.PARAMS_IN.value):  # each OUT tag is one more
            if record.parts.get(before + 1):
                record.parts.pop(before, None)
        call = self._decoder.decode(record)
        self._held_bytes += len(parts) + _OVERHEAD_BYTES
        return _Known(parts, self._function(call), expected_mmap(call))

    def of(self, block: Block, picked: npt.NDArray[np.bool_]) -> list[_Result]:
        """Return the result for each picked row. It must be given every block, in order."""
        if self._held_bytes > _MOST_BYTES:
            self._known.clear()
            self._held_bytes = 0
        context = context_rows(block.rows)
        needed = picked | (
            context if self._with_pipe else context & ~np.isin(block.rows["kind"], _PIPE)
        )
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
            key = (shape, expected.get((pid, fd))) if kind == _MMAP else shape
            found = known.get(key)
            # A row's fields nearly always tell its bytes, and comparing is quicker than hashing.
            if found and not parts.startswith(found.parts, start):
                found = known.get(key := (key, parts[start:end]))
            if not found:
                found = self._learn(block, rows[len(results)], parts[start:end])
                if kind not in _PIPE:  # what these mean depends on those before them
                    known[key] = found
            elif kind == _MMAP:
                expected.pop((pid, fd), None)
            elif found.mappable:
                expected[pid, found.mappable.fd] = found.mappable
            results.append(found.result)
        if len(results) == np.count_nonzero(picked):
            return results
        return [results[index] for index in np.flatnonzero(picked[needed]).tolist()]
