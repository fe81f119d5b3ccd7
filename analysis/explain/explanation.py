"""Rank what a cycle lost against the cycles like it, and against the link."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ckptscope import text
from ckptscope.analysis.breakdown import MOVING
from ckptscope.analysis.cycles import Comparison, Cycle
from ckptscope.analysis.explain.causes import ENOUGH_THREADS, FINDERS, KINDS, Scene, usual
from ckptscope.analysis.explain.costs import Cost, Costs, costs_of
from ckptscope.analysis.joint import Joint
from ckptscope.analysis.outline import ALL_MODES, PARKED
from ckptscope.analysis.selection import Chosen, Names, Numbers, Selection
from ckptscope.decoders.names import Namer
from ckptscope.decoders.phases import PREPARE
from ckptscope.errors import Error
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.reader import CaptureFile

SIBLINGS, LINK = "siblings", "link"
# A loss counts from this long, and from these shares of the cycle. Quiet cycles on an H100 differ
# by up to 3% in one cost.
LEAST_NS = 20_000_000
LEAST_SHARE = {SIBLINGS: 0.05, LINK: 0.10}
# Every restore has a call of about 100 ms, UVM_REGISTER_GPU. Without siblings, a call or a gap
# must be well beyond that.
LONG_NS = 150_000_000
# A sound copy on 15 threads reaches 70 to 90% of the link. From this share up, it loses nothing.
NEAR_THE_LINK = 0.6
_MOST_SIBLINGS = 20
_SAME_SIZE = 0.1
_OF_THE_PATH = (Cost.FAULTS, Cost.COPY, Cost.REST)  # what a fall back accounts for


@dataclass(frozen=True)
class Cause:
    """One thing that made a cycle slower."""

    kind: str  # such as "stalls" or "page_faults"; docs/explaining.md lists them
    title: str
    lost_ns: int
    against: str  # "siblings" if cycles like it did not lose this, and otherwise "link"
    phase: str  # in which most of it was lost
    pid: int  # likewise
    evidence: str
    advice: str


@dataclass(frozen=True)
class Explanation:
    """Why one cycle took as long as it did."""

    cycle: int
    mode: str
    pids: list[int]
    total_ns: int  # in all of its phases
    siblings: list[int]  # the nearest cycles of the same mode, size and processes
    siblings_ns: int | None  # their median total
    causes: list[Cause]  # those against its siblings and then those against the link, by size

    @property
    def stands_out(self) -> list[Cause]:
        """The causes that set it apart from its siblings, or all of them if it has none."""
        return [cause for cause in self.causes if cause.against == SIBLINGS or not self.siblings]


class _Loss(NamedTuple):
    ns: float
    pid: int
    phase: str


def _course(cycle: Cycle) -> tuple[object, ...]:
    """Return who went through which phases, and how each ended. Only like courses compare."""
    results = [(name, cycle.phases[name].phase.result) for name in cycle.timed if name != PREPARE]
    return list(cycle.ranks), results, cycle.complete


class Explainer:
    """Explains the cycles of one capture. Siblings are found among all, whatever is selected."""

    def __init__(self, found: Comparison) -> None:
        self._found = found
        outline, selection = found.chosen.outline, found.chosen.selection
        everywhere = Selection.of(phase=[name for name, _ in selection.phases], pid=selection.pids)
        self._all = found.cycles_in(Chosen(outline, everywhere))
        self._namer = Namer(tables.select(found.meta.get("driver")), found.capture.paths)
        self._costs: dict[tuple[int, int, str], Costs] = {}
        self._sizes = {cycle.number: cycle.size_bytes for cycle in self._all}
        self._courses = {cycle.number: _course(cycle) for cycle in self._all}

    def _costs_of(self, cycle: Cycle, pid: int, name: str) -> Costs:
        if (key := (cycle.number, pid, name)) not in self._costs:
            rank = self._found.chosen.outline.cycles[cycle.number - 1].ranks[pid]
            holds_lock = name == "lock" or (name == "checkpoint" and "lock" not in rank)
            self._costs[key] = costs_of(cycle.ranks[pid][name], self._namer, holds_lock)
        return self._costs[key]

    def _like(self, cycle: Cycle, has_mode: Callable[[str], bool], sized: bool) -> list[Cycle]:
        size = self._sizes[cycle.number]
        alike = (
            other
            for other in sorted(self._all, key=lambda other: abs(other.number - cycle.number))
            if other.number != cycle.number and has_mode(other.mode)
            if not sized or abs(self._sizes[other.number] - size) <= _SAME_SIZE * size
            if self._courses[other.number] == self._courses[cycle.number]
        )
        return sorted(islice(alike, _MOST_SIBLINGS), key=lambda other: other.number)

    def _same_phase(self, cycles: Sequence[Cycle], pid: int, name: str) -> list[Costs]:
        return [self._costs_of(other, pid, name) for other in cycles if name in other.ranks[pid]]

    def _to_the_link(self, costs: Costs, cost: Cost) -> float:
        """Return the part of a cost that a transfer at the link's speed would not have had."""
        spent_ns = costs.ns[cost]
        if cost == Cost.CALLS:
            return sum(c.longest_ns for c in costs.calls.values() if c.longest_ns > LONG_NS)
        if cost == Cost.REST:  # without a record of the copies, they are in it
            recorded = len(costs.phase.copies) or not costs.phase.staging_bytes
            return spent_ns if recorded and costs.longest_gap_ns > LONG_NS else 0
        link = self._found.ceiling("pinned", costs.phase.phase.name)
        if cost == Cost.STORE and link:
            return max(0, spent_ns - costs.stored_bytes * 1e9 / link)
        if cost != Cost.COPY:
            return spent_ns
        if link:
            ideal_ns = costs.flow_bytes * 1e9 / link
            return spent_ns - ideal_ns if ideal_ns < NEAR_THE_LINK * spent_ns else 0
        return spent_ns * max(0, 1 - costs.threads[1] / ENOUGH_THREADS)

    def _losses(
        self, cycle: Cycle, siblings: list[Cycle], costs: Sequence[Cost]
    ) -> Iterator[_Loss]:
        """Against the link if there are no `siblings`. A rank counts while the job waits for it."""
        for pid, rank in cycle.ranks.items():
            for name in (name for name in rank if name != PREPARE):  # the program runs meanwhile
                mine, theirs = (
                    self._costs_of(cycle, pid, name),
                    self._same_phase(siblings, pid, name),
                )
                if not siblings:
                    lost = sum(self._to_the_link(mine, cost) for cost in costs)
                elif theirs:
                    spent = [sum(one.ns[cost] for cost in costs) for one in (mine, *theirs)]
                    whole = [one.phase.phase.duration_ns for one in (mine, *theirs)]
                    # Time that only went from one cost to another was not lost.
                    lost = min(spent[0] - usual(spent[1:]), max(0, whole[0] - usual(whole[1:])))
                else:
                    continue
                if isinstance(joint := cycle.phases[name], Joint):
                    awaited = joint.awaited_ns(pid)
                    job_lost = cycle.phase_ns(name) - usual(c.phase_ns(name) for c in siblings)
                    lost = max(-awaited, min(lost, awaited, max(0, job_lost)))
                yield _Loss(lost, pid, name)

    def _scene(self, cycle: Cycle, siblings: list[Cycle], loss: _Loss) -> Scene:
        meta, note = self._found.meta, cycle.note
        huge_pages = meta["huge_pages"] != "never" if "huge_pages" in meta else None
        return Scene(
            cycle,
            self._costs_of(cycle, loss.pid, loss.phase),
            self._same_phase(siblings, loss.pid, loss.phase),
            self._found.ceiling("pinned", loss.phase),
            note.get("cores") if note else None,
            note.get("huge_pages", huge_pages) if note else huge_pages,
        )

    def _cause(self, cycle: Cycle, siblings: list[Cycle], cost: Cost) -> Cause | None:
        losses = list(self._losses(cycle, siblings, [cost]))
        lost_ns, against = sum(loss.ns for loss in losses), SIBLINGS if siblings else LINK
        if lost_ns < max(LEAST_NS, LEAST_SHARE[against] * _stopped_ns(cycle)):
            return None
        worst = max(losses)
        kind, evidence = FINDERS[cost](self._scene(cycle, siblings, worst))
        if others := [loss for loss in losses if loss is not worst and loss.ns > lost_ns / 10]:
            where = " and ".join(dict.fromkeys(loss.phase for loss in others))
            whose = "other ranks' " * all(loss.pid != worst.pid for loss in others)
            more = text.duration(sum(loss.ns for loss in others))
            evidence += f" The loss includes {more} in the {whose}{where}."
        title, advice = KINDS[kind]
        return Cause(kind, title, round(lost_ns), against, worst.phase, worst.pid, evidence, advice)

    def _fallback(self, cycle: Cycle) -> Cause | None:
        """A cycle fell back if its note says so or, without one, if it is stock after fast ones."""
        note, order = cycle.note, ALL_MODES.index
        if not cycle.complete or cycle.phases.keys().isdisjoint(MOVING):
            return None
        # A fall back may hide its size, if the shim did not recognise the staging buffer.
        sized = bool(self._sizes[cycle.number])
        better = self._like(
            cycle, lambda mode: order(cycle.mode) < order(mode) < order(PARKED), sized
        )
        if note and note["fallback"]:
            reason = f"The accelerator stood aside: {note['fallback']}."
            if asked := [other for other in better if other.mode == note.get("mode")]:
                better = asked
        elif not note and cycle.mode == "stock" and any(c.number < cycle.number for c in better):
            reason = (
                "Earlier cycles were accelerated, and the capture does not say why this was not."
            )
        else:
            return None
        losses = list(self._losses(cycle, better, _OF_THE_PATH))
        if not sized and not better:  # its map and its copies are all among the rest
            losses = [
                _Loss(self._costs_of(cycle, pid, name).phase.parts_ns["rest"], pid, name)
                for pid, rank in islice(cycle.ranks.items(), 1)
                for name in rank.keys() & MOVING
            ]
            reason += " Its copies were not recorded, so the loss is an upper estimate."
        if better:
            reason += f" The loss is against {cycles_text([other.number for other in better])}."
        title, advice = KINDS["fallback"]
        if cycle.mode != "stock":
            title = "A fall back to a slower path"
        worst, lost_ns = max(losses), max(0, round(sum(loss.ns for loss in losses)))
        against = SIBLINGS if better else LINK
        return Cause("fallback", title, lost_ns, against, worst.phase, worst.pid, reason, advice)

    def explain(self, cycle: Cycle) -> Explanation:
        siblings = self._like(cycle, cycle.mode.__eq__, sized=True)
        causes = [fallback := self._fallback(cycle)]
        for cost in Cost:
            if not (fallback and cost in _OF_THE_PATH):
                apart = self._cause(cycle, siblings, cost) if siblings else None
                causes.append(apart or self._cause(cycle, [], cost))
        usual_ns = usual(sum(map(other.phase_ns, stopped_phases(cycle))) for other in siblings)
        return Explanation(
            cycle.number,
            cycle.mode,
            list(cycle.ranks),
            _stopped_ns(cycle),
            [other.number for other in siblings],
            round(usual_ns) if siblings else None,
            sorted(
                filter(None, causes),
                key=lambda cause: (bool(siblings) and cause.against == LINK, -cause.lost_ns),
            ),
        )


def stopped_phases(cycle: Cycle) -> list[str]:
    """Return the phases in which the program waits, which are those of an explanation's total."""
    return [name for name in cycle.phases if name != PREPARE]


def _stopped_ns(cycle: Cycle) -> int:
    return sum(map(cycle.phase_ns, stopped_phases(cycle)))


def listed(items: Sequence[object]) -> str:
    """Return words such as `lock, checkpoint and restore`."""
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def cycles_text(numbers: Sequence[int]) -> str:
    """Return words such as `cycle 3`, `cycles 3 and 9` or `12 cycles from 1 to 40`."""
    if len(numbers) > 9:
        return f"{len(numbers)} cycles from {numbers[0]} to {numbers[-1]}"
    return f"cycle{'s' * (len(numbers) > 1)} {listed(numbers)}"


def explanations(found: Comparison) -> list[Explanation]:
    return list(map(Explainer(found).explain, found.cycles))


def explained(capture: CaptureFile, selection: Selection) -> tuple[Comparison, list[Explanation]]:
    found = Comparison(capture, selection)
    if not found.cycles:
        if capture.damage:
            raise Error(f"{capture.path} {capture.damage} before its first cycle. Copy it again.")
        raise Error(f"{capture.path} holds no cycle to explain. `ckptscope cycle` records one.")
    return found, explanations(found)


def explain(
    capture: str | os.PathLike[str],
    *,
    cycle: Numbers = None,
    mode: Names = None,
    phase: Names = None,
    pid: Numbers = None,
) -> list[Explanation]:
    """Say why each cycle of a capture took as long as it did.

    Returns one `Explanation` for each selected cycle, in order. Its `causes` rank what the cycle
    lost against its siblings, which are the cycles of the same mode and size, and then against the
    link. Each has its time, its evidence and what to change; a quiet cycle has none that
    `stands_out`.

    `cycle` (from 1), `mode`, `phase` (such as `"restore"`) and `pid` each take one value or
    several. Raises `Error` if the file is no capture, or has no such cycle.
    """
    return explained(CaptureFile(capture), Selection.of(cycle, mode, phase, pid))[1]
