"""Compare phase by phase: results, calls, their order, sizes, arguments and times."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ckptscope.analysis.diff.fields import changed_fields
from ckptscope.analysis.diff.order import Edit, edits, unedited
from ckptscope.analysis.diff.pairing import pair_ranks
from ckptscope.analysis.diff.sides import Integers, PhaseCalls, Shapes, Side, ranks
from ckptscope.analysis.distinct import paused_collector
from ckptscope.analysis.outline import Outline
from ckptscope.analysis.selection import EVERYTHING, Chosen, Names, Numbers, Selection
from ckptscope.errors import Error, UsageError
from ckptscope.tracer.capture.reader import CaptureFile

_SAME_MACHINE = {"gpu": "GPUs", "driver": "drivers"}


class Totals(NamedTuple):
    """The calls of one name in one phase."""

    calls: int = 0
    failed: int = 0
    bytes: int = 0
    total_ns: int = 0


class NameDiff(NamedTuple):
    name: str
    a: Totals
    b: Totals
    same: bool  # in number, sizes, failures and fields


class FieldDiff(NamedTuple):
    """A field that differs between calls in the same place of the order."""

    name: str  # of the call
    field: str  # a path such as "params.flags"
    a: str  # spelled as `show` does; "0" if it is zero or absent
    b: str
    calls: int  # how many have just this change
    a_index: int  # the first one's place in A's order


@dataclass(frozen=True)
class PhaseDiff:
    """One phase of one process, on both sides."""

    phase: str
    number: int  # among the process's selected phases of that name, from 1
    a: Side | None  # None: only the other side has this phase
    b: Side | None
    names: list[NameDiff]  # the largest change in time first
    edits: list[Edit]
    fields: list[FieldDiff]

    @property
    def same(self) -> bool:
        """Whether the result, the calls, their order, their sizes and their arguments agree."""
        if not self.a or not self.b or self.a.result != self.b.result:
            return False
        return not self.edits and all(name.same for name in self.names)


@dataclass(frozen=True)
class Diff:
    """What `diff` found: an entry for each phase of each process, and what else differs."""

    phases: list[PhaseDiff]
    warnings: list[str]

    @property
    def same(self) -> bool:
        """Whether the two sides differ in nothing but times, handles and addresses."""
        return all(phase.same for phase in self.phases)


class _Comparer:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self._fields = shapes.shapes, shapes.fields
        self._names = np.array([shape.name for shape in self._shapes], object)
        self._distinct_names, self._name_numbers = np.unique(self._names, return_inverse=True)
        self._failed = np.array([shape.failed for shape in self._shapes], np.int64)
        self._sizes = np.array([shape.size for shape in self._shapes], np.int64)
        self._in_runs = np.array([shape.in_runs for shape in self._shapes], bool)

    def _totals(self, calls: PhaseCalls | None) -> dict[str, Totals]:
        if not calls:
            return {}
        names, inverse = np.unique(self._name_numbers[calls.shapes], return_inverse=True)
        sums = np.zeros((len(Totals._fields), len(names)), np.int64)
        counted = np.ones_like(inverse), self._failed[calls.shapes], self._sizes[calls.shapes]
        for total, each in zip(sums, (*counted, calls.durations_ns), strict=True):
            np.add.at(total, inverse, each)
        return dict(
            zip(
                self._distinct_names[names].tolist(),
                map(Totals._make, sums.T.tolist()),
                strict=True,
            )
        )

    def _sizes_by_name(self, calls: PhaseCalls | None) -> Counter[tuple[str, int]]:
        shapes = calls.shapes if calls else np.zeros(0, np.int64)
        return Counter(zip(self._names[shapes].tolist(), self._sizes[shapes].tolist(), strict=True))

    def _order(self, calls: PhaseCalls) -> Integers:
        """A run of copies is one step."""
        shapes, names = calls.shapes, self._names[calls.shapes]
        repeats = np.append(False, self._in_runs[shapes[1:]] & (names[1:] == names[:-1]))
        return np.asarray(shapes[~repeats[: len(shapes)]])

    def _field_changes(self, a: Integers, b: Integers, found: list[Edit]) -> list[FieldDiff]:
        pairs: dict[tuple[int, int], list[int]] = {}
        for left, right in unedited(found, len(a)):
            for at in np.flatnonzero(a[left] != b[right]).tolist():
                pair = int(a[left.start + at]), int(b[right.start + at])
                pairs.setdefault(pair, []).append(left.start + at)
        changes: dict[tuple[str, str, str, str], tuple[int, int]] = {}
        for (ours, theirs), places in pairs.items():
            for change in changed_fields(self._fields[ours], self._fields[theirs]):
                key = self._shapes[ours].name, *change
                count, first = changes.get(key, (0, places[0]))
                changes[key] = count + len(places), first
        return [FieldDiff(*key, *where) for key, where in changes.items()]

    def phase(self, key: tuple[str, int], a: PhaseCalls | None, b: PhaseCalls | None) -> PhaseDiff:
        order, fields, changed = [], [], set()
        if not (a and b and np.array_equal(a.shapes, b.shapes)):
            sizes = self._sizes_by_name(a).items() ^ self._sizes_by_name(b).items()
            changed = {name for (name, _), _ in sizes}
            if a and b:
                ours, theirs = self._order(a), self._order(b)
                order = edits(self._names[ours].tolist(), self._names[theirs].tolist())
                fields = self._field_changes(ours, theirs, order)
        old, new = self._totals(a), self._totals(b)
        changed |= {field.name for field in fields}
        names, none = [], Totals()
        for name in old | new:
            left, right = old.get(name, none), new.get(name, none)
            same = name not in changed and left.failed == right.failed
            names.append(NameDiff(name, left, right, same))
        names.sort(key=lambda one: (-abs(one.b.total_ns - one.a.total_ns), one.name))
        return PhaseDiff(*key, a and a.side, b and b.side, names, order, fields)


def _warnings(a: CaptureFile, b: CaptureFile) -> Iterator[str]:
    for key, plural in _SAME_MACHINE.items():
        left, right = a.meta.get(key, "unknown"), b.meta.get(key, "unknown")
        if left != right:
            yield f"The {plural} differ ({left} and {right}), so calls and times may differ too."
    old, new = a.meta.get("libcuda"), b.meta.get("libcuda")
    if old and new and old != new:
        yield f"The versions of libcuda differ ({old} and {new})."


def _two_sides(selection: Selection) -> tuple[Selection, Selection]:
    """Within one capture, the field that has two values says what is compared."""
    for name in ("cycles", "modes", "pids"):
        if len(values := getattr(selection, name)) == 2:
            changes: list[dict[str, Any]] = [{name: (value,)} for value in values]
            return replace(selection, **changes[0]), replace(selection, **changes[1])
    raise UsageError("To compare within one capture, choose two cycles, two modes or two pids.")


def compare(
    a: CaptureFile,
    b: CaptureFile | None = None,
    selection: Selection = EVERYTHING,
    against: int | None = None,
) -> Diff:
    """Compare each process's Nth selected phase of each name with its counterpart's."""
    same_run = b is None or a.path.samefile(b.path)
    left = right = selection
    if against is not None:
        if len(selection.cycles) != 1:
            raise UsageError(
                f"Choose the one cycle that is to be compared against cycle {against}."
            )
        right = replace(selection, cycles=(against,))
    elif b is None or (same_run and len(selection.cycles) == 2):
        left, right = _two_sides(selection)
    b = b or a
    first = Outline(a)
    second = first if same_run else Outline(b)
    if not same_run and (pids := set(selection.pids)) - {*first.pids} <= {*second.pids}:
        # The two runs have pids of their own, so each side takes those that it has.
        left = replace(left, pids=tuple(pids.intersection(first.pids)))
        right = replace(right, pids=tuple(pids.intersection(second.pids)))

    with paused_collector():
        found = list(_phases(a, Chosen(first, left), b, Chosen(second, right)))
    if selection and not found:
        raise Error(f"Nothing on either side has all of this: {selection}.")
    return Diff(found, list(_warnings(a, b)))


def _phases(a: CaptureFile, left: Chosen, b: CaptureFile, right: Chosen) -> Iterator[PhaseDiff]:
    shapes = Shapes()
    sides = ranks(a, left, shapes), ranks(b, right, shapes)
    comparer, same_run = _Comparer(shapes), left.outline is right.outline
    only_left, only_right = bool(left.selection.pids), bool(right.selection.pids)
    for ours, theirs in pair_ranks(*sides, shapes, same_run):
        if only_left != only_right and not (ours if only_left else theirs):
            continue  # a pid of one run stands for its counterpart in the other, and no more
        old, new = (rank.stretches if rank else {} for rank in (ours, theirs))
        for key in sorted(new | old, key=lambda key: (old.get(key) or new[key]).start_ns):
            yield comparer.phase(key, old.get(key), new.get(key))


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str] | None = None,
    *,
    cycle: Numbers = None,
    mode: Names = None,
    phase: Names = None,
    pid: Numbers = None,
    against: int | None = None,
) -> Diff:
    """Compare two captures, or two cycles of one, phase by phase.

    Returns a `Diff`. Each of its `phases` has both sides' times, the totals for each name of call,
    the changes of order, and the fields of arguments that differ. Handles and addresses are
    ignored. The processes of a job are paired by command line and size.

    `cycle` (from 1), `mode`, `phase` and `pid` each take one value or several, and choose from both
    captures. Without `b`, give two cycles, two modes or two pids to compare, as in
    `diff("c.ckpt", cycle=(3, 6))`. With `against`, the one `cycle` of `a` is compared with that
    cycle of `b`. Raises `Error` if a file is no capture, or lacks what was chosen.
    """
    first, second = CaptureFile(a), None if b is None else CaptureFile(b)
    found = compare(first, second, Selection.of(cycle, mode, phase, pid), against)
    missing = [*first.warnings, *(second.warnings if second else [])]
    return replace(found, warnings=[*missing, *found.warnings])
