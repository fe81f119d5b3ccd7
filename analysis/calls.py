"""The decoded calls of a capture, filtered, a block at a time."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import islice

import numpy as np
import numpy.typing as npt

from ckptscope.analysis.outline import Outline
from ckptscope.analysis.selection import Chosen, Selection
from ckptscope.decoders.call import DecodedCall
from ckptscope.decoders.names import XFER, Namer
from ckptscope.decoders.phases import PREPARE, Phase, find_phases, phase_rows
from ckptscope.decoders.stream import Decoder, context_rows
from ckptscope.decoders.timeline import Timeline
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.jsonl_records import call_name
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Kind, Rows, join_rows

FAILED = "failed"  # as a status: anything but success


@lru_cache(maxsize=4096)
def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.upper(), pattern.upper()) for pattern in patterns)


@dataclass(frozen=True)
class Filter:
    """A call must pass every field that is set, by any one of its values."""

    phases: Collection[str] = ()
    names: Collection[str] = ()  # shell patterns, in any case, for the name or the escape
    statuses: Collection[str] = ()
    min_duration_ns: int = 0
    undecoded: bool = False

    def has_name(self, name: str) -> bool:
        return _matches(name, tuple(self.names))

    def passes(self, call: DecodedCall) -> bool:
        if self.names and not (self.has_name(call.name) or self.has_name(call.escape or "")):
            return False
        wanted = call.status in self.statuses or (FAILED in self.statuses and call.failed)
        return (wanted or not self.statuses) and (bool(call.undecoded) or not self.undecoded)


class _PhasesAhead:
    """Finds the phases while reading only a little ahead, so that the first call comes at once."""

    def __init__(self, capture: CaptureFile) -> None:
        self._paths = capture.paths
        self._blocks = capture.row_blocks()
        self._rows: list[Rows] = []
        self._timeline = Timeline([])
        self._settled = self._finished = False

    def through(self, block: int) -> Timeline:
        while not self._finished and (len(self._rows) <= block or not self._settled):
            # Doubling keeps the total work in proportion to the capture.
            more = [phase_rows(rows) for rows in islice(self._blocks, len(self._rows) or 1)]
            self._finished = not more
            self._rows += more
            rows = join_rows(self._rows)
            phases = find_phases(rows, self._paths)
            self._timeline = Timeline(phases)
            # A toggle is named by its reply, and a client's timings give way to the pipe's.
            waiting = any(p.name in ("toggle", PREPARE) and p.result is None for p in phases)
            from_pipe = rows[rows["kind"] != Kind.PHASE]
            by_client = len(from_pipe) < len(rows) and not find_phases(from_pipe, self._paths)
            self._settled = not waiting and not by_client
        return self._timeline


def maybe_named(rows: Rows, namer: Namer, wanted: Filter) -> npt.NDArray[np.bool_]:
    """Rules out most rows without decoding them."""
    kinds = [kind for kind in Kind if wanted.has_name(call_name(kind))]
    maybe = np.isin(rows["kind"], (*kinds, Kind.PHASE, Kind.STEP)) | ~np.isin(
        rows["kind"], list(Kind)
    )
    maybe |= (rows["kind"] == Kind.IOCTL) & (rows["request"] & 0xFF == XFER)
    for by in ("name", "escape"):
        keys = namer.keys(rows, by)
        maybe |= np.isin(keys, [k for k in set(keys.tolist()) if wanted.has_name(namer.name(k))])
    return maybe


def calls(
    capture: CaptureFile, wanted: Filter | None = None, chosen: Chosen | None = None
) -> Iterator[DecodedCall]:
    """In order of their start, decoded with the table nearest to the capture's driver."""
    wanted = wanted or Filter()
    table = tables.select(capture.meta.get("driver"))
    decoder, namer, ahead = Decoder(table), Namer(table, capture.paths), _PhasesAhead(capture)
    for number, block in enumerate(capture.blocks()):
        rows, timeline = block.rows, chosen.outline.timeline if chosen else ahead.through(number)
        names, indices = timeline.names, timeline.codes(rows)
        picked = rows["end_ns"] - rows["start_ns"] >= wanted.min_duration_ns
        if chosen:
            picked &= chosen.rows(rows)
        if wanted.phases:
            picked &= np.array([name in wanted.phases for name in names])[indices]
        if wanted.names:
            picked &= maybe_named(rows, namer, wanted)
        needed = picked | context_rows(rows)
        taken = zip(indices[needed].tolist(), picked[needed].tolist(), strict=True)
        for record, (index, shown) in zip(block.records(needed), taken, strict=True):
            call = decoder.decode(record, names[index])
            if shown and wanted.passes(call):
                yield call


def selected_calls(
    capture: CaptureFile, wanted: Filter, selection: Selection
) -> Iterator[DecodedCall]:
    """Return the calls that pass both. Plain names of phases need no look at the whole capture."""
    plain = [name for name, nth in selection.phases if nth is None]
    if selection == Selection.of(phase=plain):
        return calls(capture, replace(wanted, phases=plain))
    return calls(capture, wanted, Chosen(Outline(capture), selection))


def phases_of(capture: CaptureFile) -> list[Phase]:
    return find_phases(join_rows(map(phase_rows, capture.row_blocks())), capture.paths)


def first_start_ns(capture: CaptureFile) -> int:
    return next((int(rows["start_ns"][0]) for rows in capture.row_blocks() if len(rows)), 0)
