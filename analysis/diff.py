"""Compare two captures phase by phase. Only names, sizes and times count: no handle or address."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import takewhile
from typing import NamedTuple

from ckptscope.analysis.calls import calls, phases_of
from ckptscope.decoders.phases import RUNNING, Phase
from ckptscope.decoders.sizes import memory_bytes
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Kind

_IGNORED = (Kind.READ, Kind.WRITE, Kind.PHASE)  # they depend on the client, not on the driver
_MAX_ALIGNED = 4_000_000  # pairs of calls: aligning takes time in proportion to them or worse
_SAME_MACHINE = {"gpu": "GPUs", "driver": "drivers"}


@dataclass
class Totals:
    count: int = 0
    failed: int = 0
    bytes: int = 0
    total_ns: int = 0


@dataclass
class Side:
    """One capture's part in a phase."""

    duration_ns: int | None = None  # None for `running`
    result: int | None = None
    totals: dict[str, Totals] = field(default_factory=dict)
    sizes: Counter[tuple[str, int]] = field(default_factory=Counter)
    order: list[str] = field(default_factory=list)


class Edit(NamedTuple):
    """From these positions on, A made the calls `a` where B made the calls `b`."""

    a_index: int
    b_index: int
    a: list[str]
    b: list[str]


class NameDiff(NamedTuple):
    name: str
    a: Totals
    b: Totals
    same: bool  # but for time


class PhaseDiff(NamedTuple):
    phase: str
    number: int  # among the phases of that name, from 1
    a: Side | None  # None: only the other capture has this phase
    b: Side | None
    names: list[NameDiff]  # the largest change in time first
    edits: list[Edit]

    @property
    def same(self) -> bool:
        """Whether the result, the calls, their order and their sizes agree."""
        if not self.a or not self.b or self.a.result != self.b.result:
            return False
        return not self.edits and all(name.same for name in self.names)


class Diff(NamedTuple):
    phases: list[PhaseDiff]
    warnings: list[str]

    @property
    def same(self) -> bool:
        return all(phase.same for phase in self.phases)


def _sides(capture: CaptureFile) -> dict[tuple[str, int], Side]:
    sides, seen = {}, Counter[str]()
    coming: dict[int, list[tuple[Phase, Side]]] = {}
    for phase in phases_of(capture):
        seen[phase.name] += 1
        side = sides[phase.name, seen[phase.name]] = Side(phase.duration_ns, phase.result)
        coming.setdefault(phase.pid, []).append((phase, side))
    for waiting in coming.values():
        waiting.reverse()
    running = sides.setdefault((RUNNING, 1), Side())
    for call in calls(capture):
        record = call.record
        if record.kind in _IGNORED:
            continue
        waiting = coming.get(record.pid, [])
        while waiting and waiting[-1][0].end_ns < record.start_ns:
            waiting.pop()
        inside = waiting and waiting[-1][0].start_ns <= record.start_ns
        side, size = waiting[-1][1] if inside else running, memory_bytes(call) or 0
        totals = side.totals.setdefault(call.name, Totals())
        totals.count += 1
        totals.failed += call.failed
        totals.bytes += size
        totals.total_ns += record.end_ns - record.start_ns
        side.sizes[call.name, size] += 1
        if record.kind != Kind.COPY or side.order[-1:] != [call.name]:  # a run of copies is one
            side.order.append(call.name)
    return sides


def _shared(a: Iterator[str], b: Iterator[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, a, b)))


def edits(a: list[str], b: list[str]) -> list[Edit]:
    """What turns `a` into `b`. A stretch too long to align is one edit."""
    front = _shared(iter(a), iter(b))
    back = _shared(reversed(a[front:]), reversed(b[front:]))
    a, b = a[front : len(a) - back], b[front : len(b) - back]
    if len(a) * len(b) > _MAX_ALIGNED:
        return [Edit(front, front, a, b)]
    # Leaving the commonest names out as anchors keeps long, repetitive stretches quick.
    steps = SequenceMatcher(None, a, b, autojunk=len(a) * len(b) > _MAX_ALIGNED // 8).get_opcodes()
    return [
        Edit(front + i, front + j, a[i:i_end], b[j:j_end])
        for step, i, i_end, j, j_end in steps
        if step != "equal"
    ]


def _names(a: Side, b: Side) -> list[NameDiff]:
    resized = {name for (name, _), _ in a.sizes.items() ^ b.sizes.items()}
    found = []
    for name in a.totals | b.totals:
        left, right = a.totals.get(name, Totals()), b.totals.get(name, Totals())
        same = name not in resized and left.failed == right.failed
        found.append(NameDiff(name, left, right, same))
    return sorted(found, key=lambda one: (-abs(one.b.total_ns - one.a.total_ns), one.name))


def _warnings(a: CaptureFile, b: CaptureFile) -> Iterator[str]:
    for key, plural in _SAME_MACHINE.items():
        left, right = a.meta.get(key, "unknown"), b.meta.get(key, "unknown")
        if left != right:
            yield f"The {plural} differ ({left} and {right}), so calls and times may differ too."


def compare(a: CaptureFile, b: CaptureFile) -> Diff:
    """The Nth phase of each name in `a` is compared with the Nth in `b`."""
    ours, theirs = _sides(a), _sides(b)
    found = []
    for key in sorted(ours | theirs, key=lambda key: key[0] == RUNNING):
        left, right = ours.get(key), theirs.get(key)
        order = edits(left.order, right.order) if left and right else []
        found.append(PhaseDiff(*key, left, right, _names(left or Side(), right or Side()), order))
    return Diff(found, list(_warnings(a, b)))
