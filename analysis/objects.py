"""A capture's objects: their lifetimes, and their places in the staging buffer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from ckptscope.analysis.allocations import place
from ckptscope.analysis.breakdown import Breakdown, breakdowns
from ckptscope.analysis.calls import Filter, calls
from ckptscope.decoders.objects import Moment, Object, Tree
from ckptscope.decoders.phases import RUNNING
from ckptscope.errors import Error
from ckptscope.image.base import Allocation
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.reader import CaptureFile

END = 1 << 62  # later than any call
_SAVED = {"NV01_MEMORY_LOCAL_USER": "device", "NV01_MEMORY_SYSTEM": "host"}
COLUMNS = (
    *("id", "parent", "pid", "client", "handle", "class", "bytes", "mappings"),
    *("made_ns", "made_in", "freed_ns", "freed_in", "freed_with_parent"),
    *("replaces", "saved_to", "restored_from"),
)


class Range(NamedTuple):
    """In the staging buffer."""

    offset: int
    length: int


class Change(NamedTuple):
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


class History:
    def __init__(self, capture: CaptureFile) -> None:
        tree = Tree(tables.select(capture.meta.get("driver")))
        for call in calls(capture, Filter(names=tree.names)):
            tree.take(call)
        self.objects, self.undecoded = tree.objects, tree.undecoded
        self.replaces: dict[Object, Object] = {}  # made by a restore, to freed by its checkpoint
        self.saved_to: dict[Object, Range] = {}
        self.restored_from: dict[Object, Range] = {}
        found = breakdowns(capture)
        self.phases = [breakdown.phase for breakdown in found]
        self._changes = sorted(
            (
                Change(moment, change, one)
                for one in self.objects
                for moment, change in ((one.made, "made"), (one.freed, "freed"))
                if moment
            ),
            key=lambda change: change.moment.ns,
        )
        self._times = np.array([change.moment.ns for change in self._changes], np.int64)
        freed: dict[int, list[Object]] = {}
        for index, phase in enumerate(self.phases):
            if phase.name == "checkpoint" and phase.result == 0:
                freed[phase.pid] = self._lasting(index, "freed")
            elif phase.name == "restore" and phase.result == 0:
                self._join(freed.pop(phase.pid, []), self._lasting(index, "made"), found[index])

    def changes(self, index: int | None = None) -> list[Change]:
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

    def find_phase(self, name: str, number: int) -> int:
        """The index in `phases` of the `number`th of that name, counted from 1."""
        named = [index for index, phase in enumerate(self.phases) if phase.name == name]
        if not 0 < number <= len(named):
            counts = Counter(phase.name for phase in self.phases)
            has = "".join(f"{known} ({count}), " for known, count in counts.items())
            raise Error(f"The capture has no phase {name}:{number}. Choose from {has}{RUNNING}.")
        return named[number - 1]

    def end_of(self, name: str, number: int) -> int:
        """`running` ends when the first phase begins."""
        if (name, number) == (RUNNING, 1):
            return self.phases[0].start_ns - 1 if self.phases else END
        return self.phases[self.find_phase(name, number)].end_ns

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
