"""Charts of a sweep."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ckptscope import plots, text
from ckptscope.analysis.breakdown import MOVING
from ckptscope.analysis.scaling import Sweep


def across_sizes(sweep: Sweep) -> Figure:
    """Medians, with the fitted lines, for the largest number of cores."""
    table = sweep.medians()
    cores = table["cores"].max()
    table = table[table["cores"] == cores]
    fits = {(fit.mode, fit.phase): fit for fit in sweep.fits() if fit.cores == cores}
    real = sorted((f for f in fits.values() if f.mode != "floor"), key=lambda f: f.bytes_per_s)
    if best := sorted({fit.phase: fit for fit in real}.values(), key=lambda fit: fit.phase):
        costs = (f"{f.phase} {f.fixed_s:.2f} s + {text.rate(f.bytes_per_s)}" for f in best)
        title = f"At best, on {cores} cores: {', '.join(costs)}"
    else:
        title = f"Checkpoint and restore on {cores} cores"
    made = plots.figure(title, 4.2)
    span = np.geomspace(table["copied_bytes"].min() / 1.2, table["copied_bytes"].max() * 1.2)
    for axes, phase in zip(made.subplots(1, 2, sharey=True), MOVING, strict=True):
        for mode, group in table.groupby("mode", sort=False):
            colour = plots.MODE_COLOURS[str(mode)]
            moved, seconds = group["copied_bytes"] / text.GIB, group[f"{phase}_ns"] / 1e9
            axes.loglog(moved, seconds, "o", color=colour, label=mode, markersize=5)
            if fit := fits.get((str(mode), phase)):
                axes.loglog(
                    span / text.GIB, fit.fixed_s + span / fit.bytes_per_s, color=colour, lw=1
                )
        link = span / sweep.pinned(phase)
        axes.loglog(span / text.GIB, link, "--", color=plots.INK, lw=1, label="pinned copy")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(NullLocator())
        plots.tidy(axes, "data and context (GiB)", "time (s)", phase)
    plots.legend(made, axes)
    return made


def step_by_step(sweep: Sweep, size: int) -> Figure:
    """Each mode's rate over whole phases at one size, under the link's ceiling."""
    table = sweep.medians()
    table = table[(table["size_bytes"] == size) & (table["cores"] == table["cores"].max())]
    best = table[table["verified"]].sort_values("total_ns").iloc[0]
    title = f"{text.size(size)}, {best['mode']}: a cycle takes {text.duration(best['total_ns'])}"
    if best["speedup"] > 1:
        title += f", {best['speedup']:.1f} times as fast as stock"
    made = plots.figure(title, 3.8)
    for axes, phase in zip(made.subplots(1, 2, sharey=True), MOVING, strict=True):
        rates = table["copied_bytes"] / table[f"{phase}_ns"] * 1e9 / text.GIB
        colours = [plots.MODE_COLOURS[mode] for mode in table["mode"]]
        axes.bar_label(axes.bar(table["mode"], rates, color=colours), fmt="%.1f", fontsize=9)
        plots.ceiling(axes, "pinned", sweep.pinned(phase))
        axes.set_ylim(0, max(map(sweep.pinned, MOVING)) / text.GIB * 1.12)
        plots.tidy(axes, "", "whole phase (GiB/s)", phase)
    return made
