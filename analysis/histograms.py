"""Count and time the ioctls of each phase."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ckptscope.analysis.outline import Outline
from ckptscope.analysis.selection import Chosen
from ckptscope.decoders.names import Keys, Namer
from ckptscope.decoders.phases import RUNNING
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import ROW, Rows

if TYPE_CHECKING:
    import pandas as pd

_MAX_NS = (1 << 63) - 1


class Bar(NamedTuple):
    phase: str
    name: str
    calls: int
    total_ns: int


COLUMNS = ("phase", "name", "count", "total_ns")
_KEY_BITS = 36


def _sums(
    capture: CaptureFile, chosen: Chosen, namer: Namer, by: str, groups_of: Callable[[Rows], Keys]
) -> Iterator[tuple[int, str, int, int]]:
    """Yield the count and the time of the chosen ioctls, for each group of rows and each name."""
    namer.keys(np.empty(0, ROW), by)  # refuses a wrong `by` before any reading
    totals: dict[int, tuple[int, int]] = {}
    for rows in capture.row_blocks():
        rows = rows[chosen.rows(rows)] if chosen.selection else rows
        keys = namer.keys(rows, by)
        named = keys != 0
        ranked = (groups_of(rows) << _KEY_BITS | keys)[named]
        groups, inverse, counts = np.unique(ranked, return_inverse=True, return_counts=True)
        durations = (rows["end_ns"] - rows["start_ns"])[named]
        # Summed in halves, which floats hold exactly.
        high = np.bincount(inverse, durations >> np.uint64(32)).tolist()
        low = np.bincount(inverse, durations & np.uint64(0xFFFFFFFF)).tolist()
        for group, count, hi, lo in zip(groups.tolist(), counts.tolist(), high, low, strict=True):
            calls, total = totals.get(group, (0, 0))
            totals[group] = calls + count, min(total + (int(hi) << 32) + int(lo), _MAX_NS)
    for group, sums in totals.items():
        yield group >> _KEY_BITS, namer.name(group & (1 << _KEY_BITS) - 1), *sums


def _namer(capture: CaptureFile) -> Namer:
    return Namer(tables.select(capture.meta.get("driver")), capture.paths)


def bars(capture: CaptureFile, by: str = "name", chosen: Chosen | None = None) -> list[Bar]:
    """Return phases as they first came, then `running`; within each, the longest total first."""
    chosen = chosen or Chosen(Outline(capture))
    timeline = chosen.outline.timeline
    found = _sums(capture, chosen, _namer(capture), by, timeline.codes)
    ordered = sorted(found, key=lambda bar: (bar[0], -bar[3], bar[1]))
    return [Bar(timeline.names[code], name, calls, ns) for code, name, calls, ns in ordered]


def histogram(
    capture: CaptureFile, by: str = "name", chosen: Chosen | None = None
) -> "pd.DataFrame":
    """Return `bars` with the columns phase, name, count and total_ns."""
    import pandas as pd  # it takes longer to load than a million calls take to count

    frame = pd.DataFrame(bars(capture, by, chosen), columns=list(COLUMNS))
    return frame.astype({"count": "int64", "total_ns": "int64"})


def split_histogram(capture: CaptureFile, by: str, chosen: Chosen) -> "pd.DataFrame":
    """Return the same for each phase of each process apart, with its cycle, mode and pid."""
    import pandas as pd

    outline = chosen.outline
    labels = [
        (p.name, *at[1:], p.pid) for p, at in zip(outline.phases, outline.places, strict=True)
    ]
    labels += [(RUNNING, None, None, pid) for pid in outline.pids]

    def groups_of(rows: Rows) -> Keys:
        indices = outline.timeline.indices(rows)
        running = len(outline.phases) + np.searchsorted(outline.pids, rows["pid"])
        return np.where(indices < 0, running, indices)

    found = _sums(capture, chosen, _namer(capture), by, groups_of)
    ordered = sorted(found, key=lambda bar: (bar[0], -bar[3], bar[1]))
    rows = [(labels[group][0], *rest, *labels[group][1:]) for group, *rest in ordered]
    frame = pd.DataFrame(rows, columns=[*COLUMNS, "cycle", "mode", "pid"])
    return frame.astype({"count": "int64", "total_ns": "int64", "cycle": "Int64", "pid": "int64"})
