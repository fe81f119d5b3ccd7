"""Count and time the ioctls of each phase."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ckptscope.analysis.calls import phases_of
from ckptscope.decoders.names import Namer
from ckptscope.decoders.timeline import Timeline
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import ROW

if TYPE_CHECKING:
    import pandas as pd

_MAX_NS = (1 << 63) - 1


class Bar(NamedTuple):
    phase: str
    name: str
    calls: int
    total_ns: int


COLUMNS = ("phase", "name", "count", "total_ns")


def bars(capture: CaptureFile, by: str = "name") -> list[Bar]:
    """Phases as they first came, then `running`; within each, the longest total first."""
    namer = Namer(tables.select(capture.meta.get("driver")), capture.paths)
    namer.keys(np.empty(0, ROW), by)  # refuses a wrong `by` before any reading
    timeline = Timeline(phases_of(capture))
    totals: dict[int, tuple[int, int]] = {}
    for rows in capture.row_blocks():
        keys = namer.keys(rows, by)
        named = keys != 0
        ranked = (timeline.codes(rows) << 36 | keys)[named]
        groups, inverse, counts = np.unique(ranked, return_inverse=True, return_counts=True)
        durations = (rows["end_ns"] - rows["start_ns"])[named]
        # Summed in halves, which floats hold exactly.
        high = np.bincount(inverse, durations >> np.uint64(32)).tolist()
        low = np.bincount(inverse, durations & np.uint64(0xFFFFFFFF)).tolist()
        for group, count, hi, lo in zip(groups.tolist(), counts.tolist(), high, low, strict=True):
            calls, total = totals.get(group, (0, 0))
            totals[group] = calls + count, min(total + (int(hi) << 32) + int(lo), _MAX_NS)
    order = {name: code for code, name in enumerate(timeline.names)}
    found = [
        Bar(timeline.names[group >> 36], namer.name(group & (1 << 36) - 1), *sums)
        for group, sums in totals.items()
    ]
    return sorted(found, key=lambda bar: (order[bar.phase], -bar.total_ns, bar.name))


def histogram(capture: CaptureFile, by: str = "name") -> "pd.DataFrame":
    """`bars` with the columns phase, name, count and total_ns."""
    import pandas as pd  # it takes longer to load than a million calls take to count

    frame = pd.DataFrame(bars(capture, by), columns=list(COLUMNS))
    return frame.astype({"count": "int64", "total_ns": "int64"})
