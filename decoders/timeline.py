"""Place blocks of rows among the phases, without walking every phase for every block."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from ckptscope.decoders.phases import RUNNING, Phase, phase_indices
from ckptscope.tracer.capture.records import Rows


class Timeline:
    def __init__(self, phases: Sequence[Phase]) -> None:
        self.phases = phases
        # Each name once, in order of first appearance.
        self.names = list(dict.fromkeys([*(phase.name for phase in phases), RUNNING]))
        codes = {name: code for code, name in enumerate(self.names)}
        self._codes = np.array([*(codes[p.name] for p in phases), codes[RUNNING]], np.int64)
        self._starts = np.array([phase.start_ns for phase in phases], np.int64)
        self._ends = np.array([phase.end_ns for phase in phases], np.int64)

    def indices(self, rows: Rows) -> npt.NDArray[np.int64]:
        """For each row, the index in `phases` of the one in which it began, or -1."""
        if not len(rows):
            return np.empty(0, np.int64)
        first, last = int(rows["start_ns"].min()), int(rows["start_ns"].max())
        near = np.flatnonzero((self._starts <= last) & (self._ends >= first))
        found = phase_indices(rows, [self.phases[index] for index in near.tolist()])
        return np.asarray(np.append(near, -1)[found])

    def codes(self, rows: Rows) -> npt.NDArray[np.int64]:
        """For each row, the index in `names` of the phase in which it began."""
        return self._codes[self.indices(rows)]
