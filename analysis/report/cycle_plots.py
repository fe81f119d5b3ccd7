"""Charts of the cycles in one capture."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ckptscope import plots, text
from ckptscope.analysis.breakdown import COPY, DMA_WAIT, MOVING, PARTS, Breakdown
from ckptscope.analysis.cycles import Comparison, Cycle
from ckptscope.analysis.report.summary import MODE_NAMES, PART_NAMES

_PART_COLOURS = dict(
    zip(
        PARTS,
        (plots.ORANGE, plots.BLUE, plots.SKY, plots.RED, plots.GREEN, plots.GREY),
        strict=True,
    )
)
_SLICES = 300  # of a phase's timeline: about as many as a reader can tell apart
_RATE_POINTS = 30
Floats = npt.NDArray[np.float64]


def _shares(phase: Breakdown, slices: int) -> tuple[Floats, list[Floats]]:
    """The edges of equal slices of the phase in seconds, and each part's share of each slice.

    Copies and waits alternate every few microseconds, so they cannot be drawn one by one.
    """
    edges, parts = phase.timeline
    edges = edges - edges[0]
    cuts = np.linspace(0, max(edges[-1], 1), slices + 1)
    spent = (np.cumsum(np.append(0, np.diff(edges) * (parts == p))) for p in range(len(PARTS)))
    return cuts / 1e9, [np.diff(np.interp(cuts, edges, total)) / np.diff(cuts) for total in spent]


def _draw_lane(axes: Axes, cycle: Cycle, lane: int, full_s: float) -> None:
    """Phases end to end: the time between them is the client's, not the driver's."""
    began = 0.0
    for name, phase in cycle.phases.items():
        seconds = phase.phase.duration_ns / 1e9
        cuts, shares = _shares(phase, 1 + int(_SLICES * min(seconds / full_s, 1)))
        floor = np.full(len(cuts) - 1, lane + 0.3)
        for part, share in zip(PARTS, shares, strict=True):
            top = floor - 0.6 * share
            axes.stairs(
                top,
                began + cuts,
                baseline=floor,
                fill=True,
                lw=0,
                color=_PART_COLOURS[part],
                label=PART_NAMES[part],
            )
            floor = top
        if name in MOVING:
            axes.plot([began] * 2, [lane - 0.48, lane + 0.3], color=plots.INK, lw=0.8)
            if seconds > full_s * 0.16:
                label = f" {name} {text.duration(phase.phase.duration_ns)}"
                axes.text(began, lane - 0.35, label, fontsize=8, color=plots.INK)
        began += seconds
    axes.text(
        began, lane, f"  {text.duration(began * 1e9)}", va="center", fontsize=9, color=plots.INK
    )


def _length_s(cycle: Cycle) -> float:
    return max(sum(phase.phase.duration_ns for phase in cycle.phases.values()), 1) / 1e9


def _draw_lanes(axes: Axes, cycles: Sequence[Cycle], title: str = "") -> None:
    full_s = max(map(_length_s, cycles))
    for lane, cycle in enumerate(cycles):
        _draw_lane(axes, cycle, lane, full_s)
    axes.set_yticks(range(len(cycles)), [MODE_NAMES[cycle.mode] for cycle in cycles])
    axes.set(xlim=(0, full_s * 1.09), ylim=(len(cycles) - 0.55, -0.6))
    plots.tidy(axes, "time in phases (s)", title=title)


def _largest_part(cycle: Cycle) -> str:
    totals = {part: sum(p.parts_ns[part] for p in cycle.phases.values()) for part in PARTS}
    part = max(totals, key=lambda name: totals[name])
    return f"{PART_NAMES[part]} ({totals[part] / 1e9 / _length_s(cycle):.0%})"


def _finding(first: Cycle, last: Cycle) -> str:
    if first.mode == last.mode:
        return f"The largest part is {_largest_part(first)}"
    before, after = (
        f"{text.duration(_length_s(cycle) * 1e9)} ({MODE_NAMES[cycle.mode]})"
        for cycle in (first, last)
    )
    return f"From {before} to {after}; the largest part left is {_largest_part(last)}"


def timeline(cycles: Sequence[Cycle]) -> Figure:
    short = [cycle for cycle in cycles if _length_s(cycle) < max(map(_length_s, cycles)) / 3]
    groups = [group for group in (cycles, short) if group]
    made = plots.figure(
        _finding(cycles[0], cycles[-1]), 0.7 + sum(0.6 + 0.62 * len(g) for g in groups)
    )
    panels = made.subplots(len(groups), squeeze=False, height_ratios=[len(g) for g in groups])[:, 0]
    for axes, group in zip(panels, groups, strict=True):
        _draw_lanes(axes, group, "the short ones, enlarged" if group is short else "")
    plots.legend(made, panels[0])
    return made


def copy_rate(phase: Breakdown) -> float:
    """Bytes a second while the copies flow, waits for DMA included."""
    flowing_ns = phase.parts_ns[PARTS[COPY]] + phase.parts_ns[PARTS[DMA_WAIT]]
    return phase.copied_bytes * 1e9 / max(flowing_ns, 1)


def _rate_over_time(phase: Breakdown) -> tuple[Floats, Floats]:
    copies = phase.copies
    times = (
        np.append(copies["start_ns"][0], copies["end_ns"]).astype(np.int64) - phase.phase.start_ns
    )
    cuts = np.linspace(times[0], max(times[-1], times[0] + 1), min(_RATE_POINTS, len(copies)) + 1)
    moved = np.interp(cuts, times, np.append(0, np.cumsum(copies["length"], dtype=np.float64)))
    return cuts / 1e9, np.diff(moved) / np.diff(cuts) * 1e9 / text.GIB


def rates(found: Comparison) -> Figure | None:
    cycles = [mode.typical for mode in found.modes.values()]
    cycles = [cycle for cycle in cycles if all(cycle.phases[name].copied_bytes for name in MOVING)]
    if not cycles:
        return None
    out, back = (copy_rate(cycles[-1].phases[name]) for name in MOVING)
    mode = MODE_NAMES[cycles[-1].mode]
    title = f"While data flows, {mode}: {text.rate(out)} out and {text.rate(back)} in"
    pinned_out, pinned_in = (found.ceiling("pinned", name) for name in MOVING)
    if pinned_out and pinned_in:
        title += f", {out / pinned_out:.0%} and {back / pinned_in:.0%} of the link"
    made = plots.figure(title, 3.8)
    panels = made.subplots(1, 2, sharey=True)
    for axes, name in zip(panels, MOVING, strict=True):
        for cycle in cycles:
            cuts, values = _rate_over_time(cycle.phases[name])
            axes.stairs(
                values,
                cuts,
                color=plots.MODE_COLOURS[cycle.mode],
                lw=1.4,
                label=MODE_NAMES[cycle.mode],
            )
        for memory in ("pinned", "pageable"):
            plots.ceiling(axes, memory, found.ceiling(memory, name))
        axes.set_xlim(left=0)
        plots.tidy(axes, "since the phase began (s)", "copy rate (GiB/s)", name)
    panels[0].set_ylim(0, panels[0].get_ylim()[1] * 1.05)
    plots.legend(made, panels[0])
    return made
