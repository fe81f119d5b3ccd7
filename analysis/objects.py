"""A capture's objects: their lifetimes, and their places in the staging buffer."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from ckptscope.analysis.allocations import place
from ckptscope.analysis.breakdown import Breakdown, breakdowns
from ckptscope.analysis.calls import Filter, maybe_named
from ckptscope.analysis.distinct import Distinct, paused_collector, read_ahead
from ckptscope.analysis.outline import Outline
from ckptscope.analysis.selection import Chosen, Selection
from ckptscope.decoders.names import Namer
from ckptscope.decoders.objects import Moment, Object, Tree
from ckptscope.decoders.phases import RUNNING
from ckptscope.image.base import Allocation
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.reader import CaptureFile

END = 1 << 62  # later than any call
_SAVED = {"NV01_MEMORY_LOCAL_USER": "device", "NV01_MEMORY_SYSTEM": "host"}
COLUMNS = (
    *("id", "parent", "pid", "client", "handle", "class", "bytes", "mappings"),
    *("made_ns", "made_in", "freed_ns", "freed_in", "freed_with_parent"),
    *("replaces", "saved_to", "restored_from"),
    *("cycle", "mode", "phase", "freed_cycle"),
)


class Range(NamedTuple):
    """In the staging buffer."""

    offset: int
    length: int


class ObjectChange(NamedTuple):
    moment: Moment
    change: str  # made or freed
    object: Object


def _placed(made: list[Object], restore: Breakdown) -> Iterator[tuple[Object, Range]]:
    """Nothing, unless the copies tile the whole buffer."""
    copies = np.sort(restore.copies, order="addr")
    tiled = np.array_equal(copies["addr"][1:], (copies["addr"] + copies["length"])[:-1])
    if not tiled or not 0 < restore.copied_bytes == restore.staging_bytes:
        return
    lengths, first_ns = copies["length"].tolist(), int(copies["start_ns"].min())
    counts = Counter(lengths)
    saved = [o for o in made if o.class_name in _SAVED and o.made and o.made.ns < first_ns]
    wanted = [Allocation(0, o.size or 0, _SAVED[o.class_name], o.handle, None) for o in saved]
    found = place(wanted, lengths, max(counts, key=lambda length: length * counts[length]))
    for one, allocation in zip(saved, found, strict=False):
        yield one, Range(allocation.offset, allocation.length)


def _grown(capture: CaptureFile, outline: Outline) -> Tree:
    table = tables.select(capture.meta.get("driver"))
    tree, namer = Tree(table), Namer(table, capture.paths)
    distinct, wanted = Distinct(table, tree.understand), Filter(names=tree.names)
    phase_names = np.array(outline.timeline.names, object)
    for block in read_ahead(capture):
        rows = block.rows[picked := maybe_named(block.rows, namer, wanted)]
        when = rows["start_ns"].tolist(), phase_names[outline.timeline.codes(rows)].tolist()
        events = distinct.of(block, picked)
        for event, pid, ns, phase in zip(events, rows["pid"].tolist(), *when, strict=True):
            if event:
                tree.take(event, pid, Moment(ns, phase))
    return tree


class History:
    """Every object that a capture's processes ever had."""

    def __init__(self, capture: CaptureFile, outline: Outline | None = None) -> None:
        self.outline = outline or Outline(capture)
        with paused_collector():
            self._read(capture)

    def _read(self, capture: CaptureFile) -> None:
        tree = _grown(capture, self.outline)
        self.objects, self.undecoded = tree.objects, tree.undecoded
        self.replaces: dict[Object, Object] = {}  # made by a restore, to freed by its checkpoint
        self.saved_to: dict[Object, Range] = {}
        self.restored_from: dict[Object, Range] = {}
        found = breakdowns(capture, self.outline)
        self.phases = [breakdown.phase for breakdown in found]
        changes = [ObjectChange(one.made, "made", one) for one in self.objects if one.made]
        changes += [ObjectChange(one.freed, "freed", one) for one in self.objects if one.freed]
        times = np.array([change.moment.ns for change in changes], np.int64)
        order = np.lexsort((np.array([change.object.id for change in changes]), times))
        self._changes: list[ObjectChange] = [changes[index] for index in order.tolist()]
        self._times = times[order]
        freed: dict[int, list[Object]] = {}
        self._indices: dict[int, list[int]] = {}  # of each process's phases
        for index, phase in enumerate(self.phases):
            self._indices.setdefault(phase.pid, []).append(index)
            if phase.name == "checkpoint" and phase.result == 0:
                freed[phase.pid] = self._lasting(index, "freed")
            elif phase.name == "restore" and phase.result == 0:
                self._join(freed.pop(phase.pid, []), self._lasting(index, "made"), found[index])

    def changes(self, index: int | None = None) -> list[ObjectChange]:
        """In order: those of one of `phases`, or all."""
        if index is None:
            return self._changes
        phase = self.phases[index]
        first, last = np.searchsorted(self._times, [phase.start_ns, phase.end_ns + 1])
        return [change for change in self._changes[first:last] if change.object.pid == phase.pid]

    def _lasting(self, index: int, change: str) -> list[Object]:
        """Without the objects that the phase both made and freed, for its own use."""
        changes = self.changes(index)
        counts = Counter(one.object for one in changes)
        return [one.object for one in changes if one.change == change and counts[one.object] == 1]

    def _join(self, freed: list[Object], made: list[Object], restore: Breakdown) -> None:
        """Handles change across a cycle. GPU addresses cannot, since the program holds them."""
        by_address = {(old.gpu_address, old.size): old for old in freed if old.gpu_address}
        self.restored_from.update(_placed(made, restore))
        for new in made:
            if old := by_address.get((new.gpu_address or 0, new.size)):
                self.replaces[new] = old
                if new in self.restored_from:
                    self.saved_to[old] = self.restored_from[new]

    def _chosen(self, selection: Selection) -> Chosen:
        """A bare name of a phase means the first, since a tree stands at one moment."""
        if not selection.cycles and not selection.modes:
            phases = tuple((name, 1 if nth is None else nth) for name, nth in selection.phases)
            selection = replace(selection, phases=phases)
        return Chosen(self.outline, selection).check_not_empty()

    def _moments(self, selection: Selection) -> dict[int, int]:
        """Return, by pid, the end of the last selected phase. `running` ends at the first."""
        chosen, pids = self._chosen(selection), selection.pids or self.outline.pids
        if selection == Selection(pids=selection.pids):
            return dict.fromkeys(pids, END)
        began = {phase.pid: phase.start_ns - 1 for phase in reversed(self.phases)}
        moments = {pid: began.get(pid, END) for pid in pids if selection.takes_running}
        return moments | {self.phases[i].pid: self.phases[i].end_ns for i in chosen.indices}

    def alive(self, selection: Selection) -> tuple[list[Object], dict[int, int]]:
        """Return the objects as the selection left them, and that moment for each process."""
        at = self._moments(selection)
        return [one for one in self.objects if one.pid in at and one.alive_at(at[one.pid])], at

    def every(self, selection: Selection) -> list[Object]:
        """Return every object of the selected processes."""
        selection.check(self.outline)
        return [one for one in self.objects if not selection.pids or one.pid in selection.pids]

    def selected_changes(self, selection: Selection) -> list[ObjectChange]:
        """Return what was made and freed in the selected phases, in order."""
        found = []
        if selection.takes_running:
            until = self._moments(replace(selection, phases=selection.phases and ((RUNNING, 1),)))
            found = [c for c in self._changes if c.moment.ns <= until.get(c.object.pid, -1)]
        if selection != Selection(pids=selection.pids):
            found += [c for index in self._chosen(selection).indices for c in self.changes(index)]
        return sorted(found, key=lambda change: change.moment.ns)

    def _place(self, pid: int, moment: Moment | None) -> tuple[int | None, str | None]:
        """Return the cycle and the mode in which something happened."""
        if not moment or moment.phase == RUNNING:
            return None, None
        indices = self._indices[pid]
        latest = bisect_right(indices, moment.ns, key=lambda index: self.phases[index].start_ns)
        return self.outline.places[indices[latest - 1]][1:]

    def as_json(self, one: Object) -> dict[str, Any]:
        replaced = self.replaces.get(one)
        ranges = (self.saved_to.get(one), self.restored_from.get(one))
        values = (
            *(one.id, one.parent and one.parent.id, one.pid, one.client, one.handle),
            *(one.class_name, one.size, [asdict(mapping) for mapping in one.mappings]),
            *(one.made or (None, None)),
            *(one.freed or (None, None)),
            *(one.freed_with_parent, replaced and replaced.id),
            *(found and found._asdict() for found in ranges),
            *self._place(one.pid, one.made),
            one.made and one.made.phase,
            self._place(one.pid, one.freed)[0],
        )
        return dict(zip(COLUMNS, values, strict=True))


def depth_first(objects: list[Object]) -> Iterator[tuple[int, Object]]:
    """Each object, with its depth, before its children."""
    present = set(objects)
    children: dict[Object | None, list[Object]] = {}
    for one in reversed(objects):
        children.setdefault(one.parent if one.parent in present else None, []).append(one)
    waiting = [(0, root) for root in children.get(None, [])]
    while waiting:
        depth, one = waiting.pop()
        yield depth, one
        waiting += [(depth + 1, child) for child in children.get(one, [])]
