"""One self-contained HTML page. It has no script, and loads nothing."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from ckptscope import plots, text
from ckptscope.analysis.breakdown import MOVING, Breakdown
from ckptscope.analysis.cycles import Comparison
from ckptscope.analysis.histograms import histogram
from ckptscope.analysis.report import cycle_plots, summary
from ckptscope.files import replacing
from ckptscope.nvheaders import tables

_FACTS = {
    "gpu": "GPU",
    "driver": "Driver",
    "link": "Link",
    "cpu": "CPU",
    "cores": "Cores",
    "kernel": "Kernel",
    "huge_pages": "Huge pages",
    "created": "Recorded",
    "tool": "Recorded by",
    "dropped": "Calls dropped",
}


class Chart(NamedTuple):
    title: str
    source: str


def _chart(made: Figure | None) -> Chart | None:
    if made is None:
        return None
    encoded = base64.b64encode(plots.render(made, "svg")).decode()
    return Chart(made.get_suptitle(), f"data:image/svg+xml;base64,{encoded}")


def _staging_row(out: Breakdown, back: Breakdown) -> list[str]:
    def flow(phase: Breakdown) -> str:
        return text.rate(cycle_plots.copy_rate(phase)) if phase.copied_bytes else "not recorded"

    return [
        text.size(out.staging_bytes),
        text.duration(out.parts_ns["map"]),
        flow(out),
        flow(back),
        text.duration(back.parts_ns["unmap"]),
        str(len(out.copies)),
        str(out.copies["ret"].max(initial=1)),
        text.size(min(out.accelerated_bytes, back.accelerated_bytes)),
    ]


def _staging_table(found: Comparison) -> summary.Table:
    header = [
        "mode",
        "size",
        "map",
        "copy out",
        "copy in",
        "unmap",
        "copies",
        "threads",
        "accelerated",
    ]
    rows = [
        [summary.MODE_NAMES[name], *_staging_row(*(mode.typical.phases[p] for p in MOVING))]
        for name, mode in found.modes.items()
    ]
    return summary.Table(header, rows)


def _ioctls(found: Comparison) -> list[dict[str, Any]]:
    """For each phase, the mean over the times that it ran."""
    sections = []
    for phase, bars in histogram(found.capture).groupby("phase", sort=False, observed=True):
        runs = max(1, sum(phase in cycle.phases for cycle in found.cycles))
        longest = max(int(bars["total_ns"].max()), 1)
        rows = [
            {
                "name": text.printable(bar["name"]),
                "count": f"{bar['count'] / runs:.10g}"
                if bar["count"] % runs == 0
                else f"{bar['count'] / runs:.1f}",
                "time": text.duration(bar["total_ns"] / runs),
                "percent": round(100 * bar["total_ns"] / longest, 1),
            }
            for bar in bars.sort_values("total_ns", ascending=False).to_dict("records")
        ]
        count, time = (
            round(bars["count"].sum() / runs),
            text.duration(bars["total_ns"].sum() / runs),
        )
        sections.append({"phase": phase, "runs": runs, "count": count, "time": time, "rows": rows})
    return sections


def _section(found: Comparison) -> dict[str, Any]:
    cycles, meta = summary.shown_cycles(found), dict(found.meta)
    driver = found.meta.get("driver")
    return {
        "subject": text.printable(summary.subject(found.meta)),
        "machine": text.printable(summary.machine(found.meta)),
        "headline": summary.headline(found),
        "modes": summary.modes_table(found),
        "timeline": _chart(cycle_plots.timeline(cycles) if cycles else None),
        "phases": summary.phases_table(found),
        "rates": _chart(cycle_plots.rates(found)),
        "staging": _staging_table(found),
        "remarks": summary.remarks(found),
        "ioctls": _ioctls(found),
        "table_notice": tables.notice(driver, tables.select(driver)),
        "facts": {label: meta.get(key, "unknown") for key, label in _FACTS.items()},
        "warnings": found.warnings,
    }


def write(captures: Sequence[Comparison], path: Path, banner: str | None = None) -> None:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    page = template.render(sections=[_section(found) for found in captures], banner=banner)
    with replacing(path) as file:
        file.write(page.encode(errors="backslashreplace"))
