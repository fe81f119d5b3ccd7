"""Phases grouped into cycles, and cycles compared by mode."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from ckptscope.analysis.breakdown import MOVING, Breakdown, breakdowns
from ckptscope.tracer.capture.meta import CycleNote, Meta
from ckptscope.tracer.capture.reader import CaptureFile

MODES = ("stock", "fast", "kept")
DIRECTION = {"checkpoint": "out", "restore": "in"}
_ORDER = ("lock", "checkpoint", "restore", "unlock")


@dataclass
class Cycle:
    phases: dict[str, Breakdown] = field(default_factory=dict)
    note: CycleNote | None = None

    @property
    def mode(self) -> str:
        return max((phase.mode for phase in self.phases.values()), key=MODES.index)

    @property
    def complete(self) -> bool:
        return all(name in self.phases and self.phases[name].phase.result == 0 for name in MOVING)

    @property
    def moving_ns(self) -> int:
        """Checkpoint plus restore."""
        return sum(self.phases[name].phase.duration_ns for name in MOVING if name in self.phases)

    def moved_bytes(self, name: str) -> int:
        """Where the copies were not recorded, the staging buffer's size stands in."""
        return self.phases[name].copied_bytes or self.phases[name].staging_bytes


@dataclass
class Mode:
    """The complete cycles that ran one way."""

    name: str
    cycles: list[Cycle]

    @property
    def typical(self) -> Cycle:
        """The median cycle, whose parts add up as medians of parts would not."""
        return sorted(self.cycles, key=lambda cycle: cycle.moving_ns)[(len(self.cycles) - 1) // 2]

    @property
    def median_ns(self) -> float:
        return statistics.median(cycle.moving_ns for cycle in self.cycles)

    def phase_ns(self, name: str) -> float:
        return statistics.median(cycle.phases[name].phase.duration_ns for cycle in self.cycles)

    def rate(self, name: str) -> float:
        """Bytes a second over the whole phase, fixed costs included."""
        moved = statistics.median(cycle.moved_bytes(name) for cycle in self.cycles)
        return moved * 1e9 / max(self.phase_ns(name), 1)

    @property
    def verified(self) -> bool | None:
        checks = [cycle.note["verified"] if cycle.note else None for cycle in self.cycles]
        return False if False in checks else None if None in checks else True

    @property
    def background_ns(self) -> float:
        return statistics.median(c.note["background_ns"] if c.note else 0 for c in self.cycles)


def _group(phases: list[Breakdown], notes: list[CycleNote]) -> list[Cycle]:
    cycles: list[Cycle] = []
    open_cycles: dict[int, Cycle] = {}
    for found in phases:
        name, pid = found.phase.name, found.phase.pid
        cycle = open_cycles.get(pid)
        later = _ORDER[_ORDER.index(name) :] if name in _ORDER else (name,)
        if cycle is None or any(other in cycle.phases for other in later):
            began = found.phase.start_ns
            note = next((n for n in notes if n["start_ns"] <= began <= n["end_ns"]), None)
            cycles.append(cycle := Cycle(note=note))
            open_cycles[pid] = cycle
        cycle.phases[name] = found
    return cycles


class Comparison:
    """Everything that the summary and the report say about one capture."""

    def __init__(self, capture: CaptureFile) -> None:
        self.capture = capture
        self.meta: Meta = capture.meta
        phases = breakdowns(capture)
        # A command in the wrong state does nothing, and must not split the cycle around it.
        self.cycles = _group(
            [p for p in phases if p.phase.result != 401], self.meta.get("cycles", [])
        )
        self.failures = [found.phase for found in phases if found.phase.result != 0]
        complete = [cycle for cycle in self.cycles if cycle.complete]
        by_mode = (Mode(name, [c for c in complete if c.mode == name]) for name in MODES)
        self.modes = {mode.name: mode for mode in by_mode if mode.cycles}

    def ceiling(self, memory: str, phase: str) -> float | None:
        rates: dict[str, Any] = dict(self.meta.get("ceilings", {}))
        return rates.get(f"{memory}_{DIRECTION[phase]}") or None

    def share_of_link(self, mode: Mode, phase: str) -> float | None:
        pinned = self.ceiling("pinned", phase)
        return mode.rate(phase) / pinned if pinned else None

    def speedup(self, mode: Mode) -> float | None:
        stock = self.modes.get("stock")
        return stock.median_ns / max(mode.median_ns, 1) if stock and stock is not mode else None

    @property
    def warnings(self) -> list[str]:
        found = list(self.capture.warnings)
        for phase in self.failures[:10]:
            how = "got no reply" if phase.result is None else f"failed with result {phase.result}"
            found.append(f"A {phase.name} {how}.")
        reasons = dict.fromkeys(note["fallback"] for note in self.meta.get("cycles", []))
        return found + [f"The accelerator stood aside: {why}." for why in reasons if why]
