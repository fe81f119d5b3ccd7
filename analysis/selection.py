"""Choose part of a capture by cycle, mode, phase and process, in one way for every reader."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ckptscope.analysis.outline import ALL_MODES, ORDER, Outline, Place
from ckptscope.decoders.phases import RUNNING, Phase
from ckptscope.errors import Error, UsageError
from ckptscope.tracer.capture.records import Rows

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None


def _each(given: object) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [] if given is None else [given]
    return list(dict.fromkeys(given))


def _numbers(given: Numbers, what: str) -> tuple[int, ...]:
    for number in (found := _each(given)):
        if not isinstance(number, int | np.integer):
            raise UsageError(f"{number!r} is not a {what}. Give a whole number.")
    return tuple(map(int, found))


def _phase(spelled: str) -> tuple[str, int | None]:
    if not (found := re.fullmatch(r"([^:]+)(?::([0-9]{1,9}))?", str(spelled).lower())):
        raise UsageError(f"{spelled!r} is not a phase. Give one such as lock or restore:2.")
    return found[1], int(found[2]) if found[2] else None


def _mode(spelled: str) -> str:
    if (mode := str(spelled).lower()) not in ALL_MODES:
        raise UsageError(f"{spelled!r} is not a mode. Choose from {', '.join(ALL_MODES)}.")
    return mode


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items)) or "none"


@dataclass(frozen=True)
class Selection:
    """What is selected must pass every field that is set, by any one of its values."""

    cycles: tuple[int, ...] = ()
    modes: tuple[str, ...] = ()
    phases: tuple[tuple[str, int | None], ...] = ()  # with a number: each process's Nth
    pids: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, cycle: Numbers = None, mode: Names = None, phase: Names = None, pid: Numbers = None
    ) -> "Selection":
        """Take one value or several for each field, as the public functions do."""
        modes, phases = tuple(map(_mode, _each(mode))), tuple(map(_phase, _each(phase)))
        return cls(_numbers(cycle, "cycle"), modes, phases, _numbers(pid, "pid"))

    def __bool__(self) -> bool:
        return bool(self.cycles or self.modes or self.phases or self.pids)

    def __str__(self) -> str:
        phases = [name if nth is None else f"{name}:{nth}" for name, nth in self.phases]
        fields = {"cycle": self.cycles, "mode": self.modes, "phase": phases, "pid": self.pids}
        return "; ".join(f"{name} {_listed(values)}" for name, values in fields.items() if values)

    def takes(self, phase: Phase, place: Place) -> bool:
        named = {(phase.name, None), (phase.name, place.number)}
        return (
            (not self.cycles or place.cycle in self.cycles)
            and (not self.modes or place.mode in self.modes)
            and (not self.phases or not named.isdisjoint(self.phases))
            and (not self.pids or phase.pid in self.pids)
        )

    @property
    def takes_running(self) -> bool:
        """Calls outside the phases belong to no cycle, and so to no mode."""
        named = not self.phases or not {(RUNNING, None), (RUNNING, 1)}.isdisjoint(self.phases)
        return named and not self.cycles and not self.modes

    def check(self, outline: Outline) -> None:
        """Raise `Error`, saying what there is, if the capture lacks something that was named."""
        count = len(outline.cycles)
        modes = dict.fromkeys(cycle.mode for cycle in outline.cycles)
        most = Counter[str]()
        for phase, place in zip(outline.phases, outline.places, strict=True):
            most[phase.name] = max(most[phase.name], place.number)
        most[RUNNING] = 1
        phases = _listed(f"{name} ({number})" for name, number in most.items())
        cycles = f"1 to {count}" if count > 1 else _listed(range(1, count + 1))
        lacking = [
            *((f"cycle {n}", cycles) for n in self.cycles if not 0 < n <= count),
            *((f"{mode} cycle", _listed(modes)) for mode in self.modes if mode not in modes),
            *(
                (f"pid {pid}", _listed(outline.pids))
                for pid in self.pids
                if pid not in outline.pids
            ),
            *(
                (f"phase {name}:{nth}", phases)
                for name, nth in self.phases
                if nth is not None and not 0 < nth <= most[name]
            ),
            *((f"phase {name}", phases) for name, _ in self.phases if name not in (*ORDER, *most)),
        ]
        if lacking:
            raise Error(f"{outline.name} has no {lacking[0][0]}. It has: {lacking[0][1]}.")


EVERYTHING = Selection()


class Chosen:
    """A selection, applied to one capture."""

    def __init__(self, outline: Outline, selection: Selection = EVERYTHING) -> None:
        selection.check(outline)
        self.outline, self.selection = outline, selection
        taken = list(map(selection.takes, outline.phases, outline.places))
        self.indices = [index for index, take in enumerate(taken) if take]
        self._taken = np.array([*taken, selection.takes_running])

    def check_not_empty(self) -> "Chosen":
        """Raise `Error` if no phase passes all of the selection, nor do the calls outside them."""
        if not self._taken.any():
            raise Error(f"No phase of {self.outline.name} has all of this: {self.selection}.")
        return self

    def rows(
        self, rows: Rows, indices: npt.NDArray[np.int64] | None = None
    ) -> npt.NDArray[np.bool_]:
        """Return which rows are selected. `indices` are their phases, if those are known."""
        picked = self._taken[self.outline.timeline.indices(rows) if indices is None else indices]
        return picked & np.isin(rows["pid"], self.selection.pids) if self.selection.pids else picked
