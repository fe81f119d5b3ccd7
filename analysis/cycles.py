"""The cycles of a capture with their times, and cycles compared by mode."""

import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptscope.analysis.breakdown import MOVING, Breakdown, breakdowns
from ckptscope.analysis.joint import Joint
from ckptscope.analysis.outline import ALL_MODES, ORDER, Outline
from ckptscope.analysis.selection import EVERYTHING, Chosen, Selection
from ckptscope.checkpoint.driver.results import MEANINGS
from ckptscope.decoders.phases import PARK
from ckptscope.errors import Error
from ckptscope.tracer.capture.meta import CycleNote, Meta
from ckptscope.tracer.capture.reader import CaptureFile

MODES = ALL_MODES[:3]  # those of the staging path
DIRECTION = {"checkpoint": "out", "restore": "in"}
_MOST_FAILURES = 10  # that get a warning each


@dataclass(eq=False)
class Cycle:
    """One cycle of a process, or of a job whose ranks left the GPU together."""

    number: int
    mode: str
    note: CycleNote | None
    ranks: dict[int, dict[str, Breakdown]]  # by pid, and then by phase
    complete: bool  # every rank was checkpointed and restored, even if fewer phases are selected

    @cached_property
    def phases(self) -> dict[str, Breakdown]:
        """The phases of the job as a whole."""
        if len(self.ranks) == 1:
            return next(iter(self.ranks.values()))
        names = dict.fromkeys(name for rank in self.ranks.values() for name in rank)
        return {
            name: Joint([rank[name] for rank in self.ranks.values() if name in rank])
            for name in sorted(names, key=lambda name: (*ORDER, name).index(name))
        }

    def of_rank(self, pid: int) -> "Cycle":
        return Cycle(self.number, self.mode, self.note, {pid: self.ranks[pid]}, self.complete)

    def phase_ns(self, name: str) -> int:
        return self.phases[name].phase.duration_ns if name in self.phases else 0

    @property
    def timed(self) -> list[str]:
        """The phases that move data, or all of them if it has no such phase."""
        return [name for way in MOVING for name in self._of_way(way)] or list(self.phases)

    def _of_way(self, way: str) -> list[str]:
        """Parking is part of the way out, and an unlock of the way back if it has to refill."""
        refills = "unlock" in self.phases and len(self.phases["unlock"].steps)
        names = (PARK, way) if way == "checkpoint" else (way, "unlock") if refills else (way,)
        return [name for name in names if name in self.phases]

    def way_ns(self, way: str) -> int:
        """Return the time of the "checkpoint" or the "restore", by whichever commands it came."""
        return sum(map(self.phase_ns, self._of_way(way)))

    @property
    def moving_ns(self) -> int:
        """Checkpoint plus restore: the time of the `timed` phases."""
        return sum(map(self.phase_ns, self.timed))

    def moved_bytes(self, name: str) -> int:
        """Return the size of what that phase took off the GPU or brought back."""
        return sum(self.phases[each].data_bytes for each in self._of_way(name))

    @property
    def size_bytes(self) -> int:
        return max(map(self.moved_bytes, MOVING))

    @property
    def verified(self) -> bool | None:
        return self.note["verified"] if self.note else None


@dataclass
class Mode:
    """The complete cycles that ran one way."""

    name: str
    cycles: list[Cycle]

    @cached_property
    def typical(self) -> Cycle:
        """The median cycle, whose parts add up as medians of parts would not."""
        return sorted(self.cycles, key=lambda cycle: cycle.moving_ns)[(len(self.cycles) - 1) // 2]

    @property
    def median_ns(self) -> float:
        return statistics.median(cycle.moving_ns for cycle in self.cycles)

    def phase_ns(self, name: str) -> float:
        return statistics.median(cycle.way_ns(name) for cycle in self.cycles)

    @property
    def verified(self) -> bool | None:
        checks = [cycle.verified for cycle in self.cycles]
        return False if False in checks else None if None in checks else True

    @property
    def background_ns(self) -> float:
        return statistics.median(c.note["background_ns"] if c.note else 0 for c in self.cycles)


class Comparison:
    """Everything that the summary, the report and `explain` say about one capture."""

    def __init__(self, capture: CaptureFile, selection: Selection = EVERYTHING) -> None:
        self.capture = capture
        self.meta: Meta = capture.meta
        self.chosen = Chosen(Outline(capture), selection)
        self._phases = breakdowns(capture, self.chosen.outline)
        self.cycles = self.cycles_in(self.chosen)
        if selection and not self.cycles:
            raise Error(f"No cycle of {capture.path.name} has all of this: {selection}.")
        complete = [cycle for cycle in self.cycles if cycle.complete]
        by_mode = (Mode(name, [c for c in complete if c.mode == name]) for name in ALL_MODES)
        self.modes = {mode.name: mode for mode in by_mode if mode.cycles}

    def cycles_in(self, chosen: Chosen) -> list[Cycle]:
        """Return the cycles, with only the ranks and phases that were chosen."""
        cycles, taken = [], set(chosen.indices)
        for group in chosen.outline.cycles:
            ranks = {
                pid: {name: self._phases[at] for name, at in rank.items() if at in taken}
                for pid, rank in group.ranks.items()
                if not taken.isdisjoint(rank.values())
            }
            if ranks:
                complete = all(self._is_complete(group.ranks[pid]) for pid in ranks)
                cycles.append(Cycle(group.number, group.mode, group.note, ranks, complete))
        return cycles

    def _is_complete(self, rank: dict[str, int]) -> bool:
        done = {name for name, index in rank.items() if self._phases[index].phase.result == 0}
        return done.issuperset(MOVING) or ("checkpoint" not in rank and done >= {PARK, "unlock"})

    def ceiling(self, memory: str, phase: str) -> float | None:
        rates: dict[str, Any] = dict(self.meta.get("ceilings", {}))
        return rates.get(f"{memory}_{DIRECTION.get(phase, 'out')}") or None

    def speedup(self, mode: Mode) -> float | None:
        stock = self.modes.get("stock")
        return stock.median_ns / max(mode.median_ns, 1) if stock and stock is not mode else None

    @property
    def wrong(self) -> list[int]:
        """The numbers of the cycles after which the data was wrong, selected or not."""
        groups = self.chosen.outline.cycles
        return [group.number for group in groups if group.note and group.note["verified"] is False]

    def _failure(self, index: int) -> str:
        outline = self.chosen.outline
        phase, cycle = outline.phases[index], outline.places[index].cycle
        how = "got no reply" if phase.result is None else f"failed with result {phase.result}"
        if phase.result is not None and phase.result in MEANINGS:
            how += f" (CUDA_ERROR_{MEANINGS[phase.result].name})"
        where = [f"cycle {cycle}"] * bool(cycle) + [f"pid {phase.pid}"] * (len(outline.pids) > 1)
        article = "An" if phase.name.startswith(("a", "u")) else "A"
        return f"{article} {phase.name} {how}{' in ' * bool(where)}{', '.join(where)}."

    @property
    def warnings(self) -> list[str]:
        failed = [index for index in self.chosen.indices if self._phases[index].phase.result != 0]
        found = [*self.capture.warnings, *map(self._failure, failed[:_MOST_FAILURES])]
        if len(failed) > _MOST_FAILURES:
            found.append(f"{len(failed) - _MOST_FAILURES} more failed or got no reply.")
        reasons = dict.fromkeys(note["fallback"] for note in self.meta.get("cycles", []))
        return found + [f"The accelerator stood aside: {why}." for why in reasons if why]
