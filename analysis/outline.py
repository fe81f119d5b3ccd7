"""A capture's phases, grouped into numbered cycles. It is found without decoding any call."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ckptscope.checkpoint.driver.results import WRONG_STATE
from ckptscope.decoders.phases import PARK, PREPARE, Phase, find_phases, phase_rows
from ckptscope.decoders.timeline import Timeline
from ckptscope.tracer.capture.meta import CycleNote
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Flag, Kind, Rows, Step, join_rows

PARKED = "parked"  # the mode of a cycle that left the context on the GPU
ALL_MODES = ("stock", "fast", "kept", "direct", "direct-kept", PARKED)
ORDER = (PREPARE, "lock", PARK, "checkpoint", "restore", "unlock")
_NEVER = 1 << 62


def mode_codes(rows: Rows) -> npt.NDArray[np.int64]:
    """Return, for each row, the index in `ALL_MODES` of the last mode that it is evidence of."""
    reused, step = rows["flags"] & Flag.REUSED.value != 0, rows["kind"] == Kind.STEP
    staged = np.where(reused, 2, rows["flags"] & Flag.ACCELERATED.value != 0)
    # Until memory is unmapped, the direct path may still stand aside.
    moved = np.isin(rows["request"], (Step.UNMAP, Step.MAP)) & (rows["ret"] >= 0)
    kept = reused & (rows["request"] == Step.UNMAP)
    return np.asarray(np.where(step, moved * (3 + kept), staged), np.int64)


class Place(NamedTuple):
    """Where a phase stands.

    A command that came in the wrong state is in no cycle, nor is a prepare that none followed.
    """

    number: int  # among its process's phases of that name, from 1
    cycle: int | None
    mode: str | None


@dataclass
class _Run:
    """One process's part in a cycle."""

    pid: int
    start_ns: int
    note: CycleNote | None
    indices: dict[str, int] = field(default_factory=dict)  # of its phases, by name
    turn_ns: int = 0  # when it began to come back, or else when its last phase began
    next_ns: int = _NEVER  # when the process began its next cycle


def _runs(phases: Sequence[Phase], notes: Sequence[CycleNote]) -> list[_Run]:
    runs: list[_Run] = []
    latest: dict[int, _Run] = {}
    ahead: dict[int, int] = {}  # by pid, the index of a prepare that waits for its cycle
    for index, phase in enumerate(phases):
        if phase.result == WRONG_STATE:  # it did nothing, and must not split the cycle around it
            continue
        if phase.name == PREPARE:  # the program runs meanwhile, so no cycle has begun
            ahead[phase.pid] = index
            continue
        run = latest.get(phase.pid)
        later = ORDER[ORDER.index(phase.name) :] if phase.name in ORDER else (phase.name,)
        if run is None or any(name in run.indices for name in later):
            if run:
                run.next_ns = phase.start_ns
            runs.append(run := _Run(phase.pid, phase.start_ns, None))
            latest[phase.pid] = run
            if phase.pid in ahead:
                run.indices[PREPARE] = ahead.pop(phase.pid)
        if run.note is None:
            began = phase.start_ns
            run.note = next((n for n in notes if n["start_ns"] <= began <= n["end_ns"]), None)
        if "restore" not in run.indices:
            run.turn_ns = phase.start_ns
        run.indices[phase.name] = index
    return runs


def _together(a: _Run, b: _Run) -> bool:
    """Ranks of a job all leave before any comes back, and all come back before any leaves again."""
    if a.pid == b.pid or a.note is not b.note:
        return False
    left = max(a.start_ns, b.start_ns) <= min(a.turn_ns, b.turn_ns)
    return bool(a.note) or (left and max(a.turn_ns, b.turn_ns) < min(a.next_ns, b.next_ns))


def _jobs(runs: Sequence[_Run]) -> list[list[_Run]]:
    jobs: list[list[_Run]] = []
    for run in runs:
        if jobs and all(_together(run, member) for member in jobs[-1]):
            jobs[-1].append(run)
        else:
            jobs.append([run])
    return jobs


class Group(NamedTuple):
    """The phases of one cycle."""

    number: int
    mode: str
    note: CycleNote | None
    ranks: dict[int, dict[str, int]]  # by pid and name, the indices of the phases


def _evidence_of_modes(rows: Rows) -> Rows:
    """Leave out each copy that only repeats what the row before it shows."""
    kind, flags, pid = rows["kind"], rows["flags"], rows["pid"]
    repeats = np.zeros(len(rows), bool)
    repeats[1:] = (kind[1:] == kind[:-1]) & (flags[1:] == flags[:-1]) & (pid[1:] == pid[:-1])
    picked: Rows = rows[(mode_codes(rows) > 0) & ~(repeats & (kind == Kind.COPY))]
    return picked


class Outline:
    """Cycles are numbered from 1. The ranks of a job that leave the GPU together share one."""

    def __init__(self, capture: CaptureFile) -> None:
        pairs = [(phase_rows(rows), _evidence_of_modes(rows)) for rows in capture.row_blocks()]
        marks, evidence = (join_rows(pair[side] for pair in pairs) for side in (0, 1))
        self.name = capture.path.name
        self.pids: list[int] = np.unique(marks["pid"]).tolist()
        self.phases = find_phases(marks, capture.paths)
        self.timeline = Timeline(self.phases)
        codes = np.zeros(len(self.phases) + 1, np.int64)  # the last takes rows outside phases
        np.maximum.at(codes, self.timeline.indices(evidence), mode_codes(evidence))

        self.cycles: list[Group] = []
        cycle_of: dict[int, Group] = {}
        for job in _jobs(_runs(self.phases, capture.meta.get("cycles", []))):
            indices = [index for run in job for index in run.indices.values()]
            ranks = {run.pid: run.indices for run in sorted(job, key=lambda run: run.pid)}
            names = {name for run in job for name in run.indices}
            parked = PARK in names and "checkpoint" not in names
            mode = PARKED if parked else ALL_MODES[codes[indices].max()]
            self.cycles.append(Group(len(self.cycles) + 1, mode, job[0].note, ranks))
            cycle_of |= dict.fromkeys(indices, self.cycles[-1])

        self.places: list[Place] = []
        seen = Counter[tuple[int, str]]()
        for index, phase in enumerate(self.phases):
            seen[phase.pid, phase.name] += 1
            group = cycle_of.get(index)
            where = (group.number, group.mode) if group else (None, None)
            self.places.append(Place(seen[phase.pid, phase.name], *where))
