"""The table of calls that CSV, Parquet and DataFrames share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from ckptscope.analysis.distinct import Distinct, read_ahead
from ckptscope.analysis.selection import Chosen
from ckptscope.decoders.call import DecodedCall, Payload
from ckptscope.decoders.phases import RUNNING
from ckptscope.decoders.render import trimmed
from ckptscope.decoders.sizes import memory_bytes
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.jsonl_records import call_name
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Kind

COLUMNS: dict[str, type] = {
    **dict.fromkeys(("call", "phase", "name", "escape", "status"), str),
    **dict.fromkeys(("start_ns", "duration_ns", "bytes", "pid", "tid", "fd", "ret", "errno"), int),
    **dict.fromkeys(("path", "marks", "undecoded"), str),
    **dict.fromkeys(("args", "params", "pointed"), dict),
    "cycle": int,
    "mode": str,
}
_RECORDED = ("start_ns", "pid", "tid", "fd", "ret", "errno")
_DECODED = (
    *("call", "name", "escape", "status", "bytes", "path", "marks", "undecoded"),
    *("args", "params", "pointed"),
)
Columns = dict[str, npt.NDArray[Any]]


def _fields(data: Payload | None) -> Any:
    return data and trimmed(data.plain(data.value))


def _decoded(call: DecodedCall) -> tuple[Any, ...]:
    return (
        *(call_name(call.record.kind), call.name, call.escape, call.status, memory_bytes(call)),
        *(call.record.path, " ".join(call.marks), "; ".join(call.undecoded)),
        _fields(call.args),
        _fields(call.params),
        {name: _fields(data) for name, data in call.pointed.items()} or None,
    )


class _Addressed:
    """Gives a copy's arguments their address again. Later cycles copy to the same addresses."""

    _MOST = 1 << 17  # both ways for 128 GiB

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], dict[str, int]] = {}

    def __call__(self, args: dict[str, int], addr: int) -> dict[str, int]:
        if (found := self._known.get(key := (addr, *args.values()))) is None:
            if len(self._known) == self._MOST:
                self._known.clear()
            found = self._known[key] = dict(args, addr=addr)
        return found


def blocks(capture: CaptureFile, chosen: Chosen) -> Iterator[Columns]:
    """Yield the columns of a block of calls at a time. None is a missing value.

    Calls that are alike share their dicts.
    """
    outline = chosen.outline
    places = [
        (p.name, at.cycle, at.mode) for p, at in zip(outline.phases, outline.places, strict=True)
    ]
    labels = np.array([*places, (RUNNING, None, None)], object)
    distinct = Distinct(tables.select(capture.meta.get("driver")), _decoded, with_pipe=True)
    addressed = _Addressed()
    for block in read_ahead(capture):
        indices = outline.timeline.indices(block.rows)
        picked = chosen.rows(block.rows, indices)
        rows, decoded = block.rows[picked], distinct.of(block, picked)
        cells = np.array(decoded, object).reshape(-1, len(_DECODED))
        columns = dict(zip(_DECODED, cells.T, strict=True))
        columns |= zip(("phase", "cycle", "mode"), labels[indices[picked]].T, strict=True)
        columns |= {name: rows[name].astype(np.int64) for name in _RECORDED}
        columns["duration_ns"] = rows["end_ns"].astype(np.int64) - columns["start_ns"]
        copies = rows["kind"] == Kind.COPY
        places_in_buffer = zip(columns["args"][copies], rows["addr"][copies].tolist(), strict=True)
        columns["args"][copies] = [addressed(args, addr) for args, addr in places_in_buffer]
        yield {name: columns[name] for name in COLUMNS}


def rows(capture: CaptureFile, chosen: Chosen) -> Iterator[tuple[Any, ...]]:
    """Yield each call's values in the order of `COLUMNS`."""
    for columns in blocks(capture, chosen):
        yield from zip(*(column.tolist() for column in columns.values()), strict=True)
