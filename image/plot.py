"""An image's anatomy as a chart, from what `image map --json` prints."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from ckptscope import plots, text
from ckptscope.image.bounds import PAGE
from ckptscope.image.pages import CLASSES
from ckptscope.text import MIB

_COLOURS = {"zeros": plots.GREY, "sparse": plots.ORANGE, "code": plots.RED, "dense": plots.BLUE}


def anatomy(mapped: Mapping[str, Any], marks: Mapping[str, int] | None = None) -> Figure:
    """A lane for each class, and one for the allocations. `marks` are labelled offsets."""
    pages = mapped["pages"]
    most = max(CLASSES, key=pages.get)
    share = pages[most] / sum(pages.values())
    figure = plots.figure(f"{share:.1%} of this {text.size(mapped['bytes'])} image is {most}", 3.2)
    axes = figure.subplots()

    def spans(parts: list[dict[str, Any]]) -> list[tuple[float, float]]:
        return [(part["offset"] / MIB, part["bytes"] / MIB) for part in parts]

    labels = [f"{name}, {text.size(pages[name] * PAGE)}" for name in CLASSES]
    for lane, name in enumerate(CLASSES):  # the outline keeps a single page visible
        present = [region for region in mapped["regions"] if region["pages"][name]]
        axes.broken_barh(spans(present), (lane - 0.4, 0.8), color=_COLOURS[name], linewidth=0.8)
    if placed := spans(mapped["allocations"]):
        axes.broken_barh(placed, (len(labels) - 0.4, 0.8), facecolor="none", edgecolor=plots.INK)
        labels.append("allocations")
    for row, (label, offset) in enumerate((marks or {}).items()):
        at, left = (offset / MIB, -0.7 - 0.6 * row), offset < mapped["bytes"] / 2
        axes.plot([at[0]] * 2, [at[1], -0.45], color=plots.INK, linewidth=0.8)
        axes.text(*at, f" {label} ", ha="left" if left else "right", va="center")
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6 - 0.6 * len(marks or {}))
    plots.tidy(axes, "offset in the image (MiB)")
    return figure
