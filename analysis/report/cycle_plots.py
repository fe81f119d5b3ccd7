"""Charts of the cycles in one capture."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ckptscope import plots, text
from ckptscope.analysis.breakdown import ALL_PARTS, MOVING, Breakdown
from ckptscope.analysis.cycles import Comparison, Cycle
from ckptscope.analysis.report.flow import flow, flow_rate
from ckptscope.analysis.report.summary import MODE_NAMES, PART_NAMES, parts_of

PART_COLOURS = {
    "map": plots.ORANGE,
    "copy": plots.BLUE,
    "dma_wait": plots.SKY,
    "unmap": plots.RED,
    "ioctls": plots.GREEN,
    "rest": plots.GREY,
    "digest": plots.PINK,
    "transfer": "#6a4fb6",
    "remap": "#8c613c",
    "store": "#b8a000",
}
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
    spent = (np.cumsum(np.append(0, np.diff(edges) * (parts == p))) for p in range(len(ALL_PARTS)))
    return cuts / 1e9, [np.diff(np.interp(cuts, edges, total)) / np.diff(cuts) for total in spent]


def _draw_lane(axes: Axes, cycle: Cycle, lane: int, full_s: float) -> None:
    """Phases end to end: the time between them is the client's, not the driver's."""
    began, width = 0.0, _width(axes)
    for name in cycle.timed:
        phase = cycle.phases[name]
        seconds = phase.phase.duration_ns / 1e9
        cuts, shares = _shares(
            phase, 1 + int(_SLICES * width / plots.WIDE * min(seconds / full_s, 1))
        )
        floor = np.full(len(cuts) - 1, lane + 0.3)
        for part, share in zip(ALL_PARTS, shares, strict=True):
            if not share.any():
                continue
            top = floor - 0.6 * share
            axes.stairs(
                top,
                began + cuts,
                baseline=floor,
                fill=True,
                lw=0,
                color=PART_COLOURS[part],
                label=PART_NAMES[part],
            )
            floor = top
        if name in MOVING:
            axes.plot(
                [began] * 2,
                [lane - (0.48 if width == plots.WIDE else 0.3), lane + 0.3],
                color=plots.INK,
                lw=0.8,
            )
            if width == plots.WIDE and seconds > full_s * 0.16:
                label = f" {name} {text.duration(phase.phase.duration_ns)}"
                axes.text(began, lane - 0.35, label, fontsize=8, color=plots.INK)
        began += seconds
    total = text.duration(cycle.moving_ns)
    if width == plots.WIDE:
        axes.text(began, lane, f"  {total}", va="center", fontsize=9, color=plots.INK)
    else:
        axes.text(0, lane - 0.36, f"{MODE_NAMES[cycle.mode]}: {total}", fontsize=9, color=plots.INK)


def _width(axes: Axes) -> float:
    return float(axes.figure.bbox.width / axes.figure.dpi)


def _length_s(cycle: Cycle) -> float:
    return max(cycle.moving_ns, 1) / 1e9


def _draw_lanes(axes: Axes, cycles: Sequence[Cycle], title: str = "") -> None:
    full_s, wide = max(map(_length_s, cycles)), _width(axes) == plots.WIDE
    for lane, cycle in enumerate(cycles):
        _draw_lane(axes, cycle, lane, full_s)
    labels = [f"{MODE_NAMES[cycle.mode]}\n(cycle {cycle.number})" for cycle in cycles if wide]
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(0, full_s * (1.09 if wide else 1)), ylim=(len(cycles) - 0.55, -0.65))
    plots.tidy(axes, f"time in {' and '.join(cycles[0].timed)} (s)", title=title)


def _largest_part(cycle: Cycle) -> str:
    part, ns = max(parts_of(cycle).items(), key=lambda item: item[1])
    return f"{PART_NAMES[part]} ({ns / 1e9 / _length_s(cycle):.0%})"


def _finding(first: Cycle, last: Cycle) -> str:
    if first.mode == last.mode:
        return f"The largest part is {_largest_part(first)}"
    before, after = (
        f"{text.duration(cycle.moving_ns)} ({MODE_NAMES[cycle.mode]})" for cycle in (first, last)
    )
    return f"From {before} to {after}; the largest part left is {_largest_part(last)}"


def timeline(cycles: Sequence[Cycle], width: float = plots.WIDE) -> Figure:
    """Draw each cycle's checkpoint and restore as a lane, coloured by where the time went."""
    short = [cycle for cycle in cycles if _length_s(cycle) < max(map(_length_s, cycles)) / 3]
    groups = [group for group in (cycles, short) if group]
    height = (0.7 if width == plots.WIDE else 1.1) + sum(0.6 + 0.62 * len(g) for g in groups)
    made = plots.figure(_finding(cycles[0], cycles[-1]), height, width)
    panels = made.subplots(len(groups), squeeze=False, height_ratios=[len(g) for g in groups])[:, 0]
    for axes, group in zip(panels, groups, strict=True):
        _draw_lanes(axes, group, "the short ones, enlarged" if group is short else "")
    plots.legend(made, panels[0])
    return made


def _rate_over_time(phase: Breakdown) -> tuple[Floats, Floats]:
    copies, lengths = flow(phase)
    times = np.append(copies["start_ns"].min(), copies["end_ns"]).astype(np.int64)
    times -= phase.phase.start_ns
    cuts = np.linspace(times[0], max(times[-1], times[0] + 1), min(_RATE_POINTS, len(copies)) + 1)
    moved = np.interp(cuts, times, np.append(0, np.cumsum(lengths)))
    return cuts / 1e9, np.diff(moved) / np.diff(cuts) * 1e9 / text.GIB


def rates(found: Comparison, width: float = plots.WIDE) -> Figure | None:
    cycles = [mode.typical for mode in found.modes.values()]
    cycles = [
        cycle
        for cycle in cycles
        if all(name in cycle.phases and flow(cycle.phases[name])[1].any() for name in MOVING)
    ]
    if not cycles:
        return None
    out, back = (flow_rate(cycles[-1].phases[name]) for name in MOVING)
    mode = MODE_NAMES[cycles[-1].mode]
    title = f"Flow rate, {mode}: {text.rate(out)} out and {text.rate(back)} in"
    pinned_out, pinned_in = (found.ceiling("pinned", name) for name in MOVING)
    if pinned_out and pinned_in:
        title += f", {out / pinned_out:.0%} and {back / pinned_in:.0%} of the link"
    wide = width == plots.WIDE
    made = plots.figure(title, 3.6 if wide else 6, width)
    panels = made.subplots(*((1, 2) if wide else (2, 1)), sharey=True)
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
        plots.tidy(axes, "since the phase began (s)", "flow rate (GiB/s)", name)
    panels[0].set_ylim(0, panels[0].get_ylim()[1] * 1.05)
    plots.legend(made, panels[0])
    return made
