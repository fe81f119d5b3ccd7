"""What one side of a comparison did, by process and phase."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ckptscope.analysis.diff.fields import Fields, Flattener
from ckptscope.analysis.distinct import Distinct, read_ahead
from ckptscope.analysis.selection import Chosen
from ckptscope.decoders.call import DecodedCall
from ckptscope.decoders.phases import RUNNING
from ckptscope.decoders.sizes import memory_bytes
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Kind

_IGNORED = (Kind.READ, Kind.WRITE, Kind.PHASE)  # they depend on the client, not on the driver
Integers = npt.NDArray[np.int64]


class Side(NamedTuple):
    """One capture's part in a phase. The last four are None for the calls outside phases."""

    calls: int
    pid: int
    cycle: int | None
    mode: str | None
    duration_ns: int | None
    result: int | None


class Shape(NamedTuple):
    """All that counts of a call, besides its time."""

    name: str
    failed: bool
    size: int
    in_runs: bool  # several in a row are one step of the order


class Shapes:
    """Numbers the shapes of calls, for both sides alike."""

    def __init__(self) -> None:
        self.shapes: list[Shape] = []
        self.fields: list[Fields] = []
        self._numbers: dict[tuple[Shape, str], int] = {}

    def number(self, call: DecodedCall, fields: Fields) -> int:
        in_runs = call.record.kind in (Kind.COPY, Kind.STEP)
        shape = Shape(call.name, call.failed, memory_bytes(call) or 0, in_runs)
        number = self._numbers.setdefault((shape, repr(fields)), len(self.shapes))
        if number == len(self.shapes):
            self.shapes.append(shape)
            self.fields.append(fields)
        return number


class PhaseCalls(NamedTuple):
    """The calls of one process in one phase, in order."""

    side: Side
    start_ns: int
    shapes: Integers
    durations_ns: Integers


@dataclass(eq=False)
class Rank:
    pid: int
    command: list[str]
    # By the phase's name, and its number among the selected ones of that name.
    stretches: dict[tuple[str, int], PhaseCalls] = field(default_factory=dict)


def ranks(capture: CaptureFile, chosen: Chosen, shapes: Shapes) -> list[Rank]:
    """Return the selected processes, in order of their pids."""
    table, outline = tables.select(capture.meta.get("driver")), chosen.outline
    flattener = Flattener(table)
    distinct = Distinct(table, lambda call: shapes.number(call, flattener.fields(call)))
    pieces: dict[int, list[Integers]] = {}  # by the phase's index; then come those outside, by pid
    for block in read_ahead(capture):
        indices = outline.timeline.indices(block.rows)
        picked = chosen.rows(block.rows, indices) & ~np.isin(block.rows["kind"], _IGNORED)
        rows, indices = block.rows[picked], indices[picked]
        durations = (rows["end_ns"] - rows["start_ns"]).astype(np.int64)
        both = np.stack([np.array(distinct.of(block, picked), np.int64), durations])
        outside = len(outline.phases) + np.searchsorted(outline.pids, rows["pid"])
        indices = np.where(indices < 0, outside, indices)
        for index in np.unique(indices).tolist():
            pieces.setdefault(index, []).append(both[:, indices == index])

    commands = {one["pid"]: one["command"] for one in capture.meta.get("processes", [])}
    found = {pid: Rank(pid, commands.get(pid, [])) for pid in outline.pids}

    def calls_of(index: int) -> Integers:
        return np.hstack(pieces.pop(index, [np.empty((2, 0), np.int64)]))

    seen = Counter[tuple[int, str]]()
    for index in chosen.indices:
        phase, place, calls = outline.phases[index], outline.places[index], calls_of(index)
        seen[phase.pid, phase.name] += 1
        side = Side(calls.shape[1], phase.pid, *place[1:], phase.duration_ns, phase.result)
        key = phase.name, seen[phase.pid, phase.name]
        found[phase.pid].stretches[key] = PhaseCalls(side, phase.start_ns, *calls)
    for index, pid in enumerate(outline.pids, len(outline.phases)):
        if chosen.selection.takes_running and pid in (chosen.selection.pids or [pid]):
            side = Side((calls := calls_of(index)).shape[1], pid, None, None, None, None)
            found[pid].stretches[RUNNING, 1] = PhaseCalls(side, 1 << 62, *calls)
    return [rank for rank in found.values() if rank.stretches]
