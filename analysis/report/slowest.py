"""The slowest single calls in a capture's cycles."""

import heapq
from typing import NamedTuple

import numpy as np

from ckptscope.analysis.cycles import Comparison
from ckptscope.analysis.explain.costs import call_names
from ckptscope.decoders.names import Namer
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.records import Kind

_CALLS = (Kind.IOCTL, Kind.MMAP, Kind.MUNMAP, Kind.COPY)


class SlowCall(NamedTuple):
    """The slowest call of one name in one kind of phase."""

    duration_ns: int
    name: str
    phase: str
    cycle: int
    mode: str
    pid: int


def slowest_calls(found: Comparison, count: int = 10) -> list[SlowCall]:
    """Return the slowest first. A name appears once for a phase, or one would fill the list."""
    namer = Namer(tables.select(found.meta.get("driver")), found.capture.paths)
    worst: dict[tuple[str, str], SlowCall] = {}
    for cycle in found.cycles:
        for pid, rank in cycle.ranks.items():
            for phase_name, phase in rank.items():
                rows = phase.rows
                times = (rows["end_ns"] - rows["start_ns"]) * np.isin(rows["kind"], _CALLS)
                top = np.argsort(times)[::-1][: min(20 * count, np.count_nonzero(times))]
                for index, name in zip(top.tolist(), call_names(rows[top], namer), strict=True):
                    name += " of the staging buffer" if phase.is_staging[index] else ""
                    call = SlowCall(
                        int(times[index]), name, phase_name, cycle.number, cycle.mode, pid
                    )
                    worst[name, phase_name] = max(call, worst.get((name, phase_name), call))
    return heapq.nlargest(count, worst.values())
