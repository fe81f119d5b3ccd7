"""One self-contained HTML page. It has no script, and loads nothing."""

import base64
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from ckptscope import plots, text
from ckptscope.analysis.breakdown import ALL_PARTS, MOVING, Breakdown
from ckptscope.analysis.cycles import Comparison, Cycle
from ckptscope.analysis.explain.explanation import Explanation, cycles_text, explanations
from ckptscope.analysis.histograms import Bar, bars
from ckptscope.analysis.report import cycle_plots, side_by_side, summary
from ckptscope.analysis.report.flow import flow_rate
from ckptscope.analysis.report.slowest import SlowCall, slowest_calls
from ckptscope.files import PAGE, replacing
from ckptscope.nvheaders import tables

_MOST_EXPLAINED = 3  # of the cycles that stand out
_FACTS = {
    "gpu": "GPU",
    "driver": "Kernel driver",
    "libcuda": "libcuda",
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
    wide: str
    narrow: str


def _chart(draw: Callable[[float], Figure | None]) -> Chart | None:
    def source(made: Figure) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(plots.for_page(made)).decode()}"

    wide, narrow = draw(plots.WIDE), draw(plots.NARROW)
    return Chart(wide.get_suptitle(), source(wide), source(narrow)) if wide and narrow else None


def _stacks(cycles: Sequence[tuple[str, Cycle]]) -> dict[str, Any] | None:
    """Return labelled cycles as bars of their parts, all to one scale."""
    if not cycles:
        return None
    longest = max(1, *(cycle.moving_ns for _, cycle in cycles))
    parts = [summary.parts_of(cycle) for _, cycle in cycles]
    shown = [part for part in ALL_PARTS if any(each[part] for each in parts)]
    lanes = [
        {
            "label": label,
            "time": text.duration(cycle.moving_ns),
            "parts": [(part, text.duration(ns[part]), 100 * ns[part] / longest) for part in shown],
        }
        for (label, cycle), ns in zip(cycles, parts, strict=True)
    ]
    return {"key": shown, "lanes": lanes}


def _staging_row(out: Breakdown, back: Breakdown) -> list[str]:
    def flow(phase: Breakdown) -> str:
        return text.rate(flow_rate(phase)) if phase.copied_bytes else "not recorded"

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


def _staging_table(found: Comparison) -> summary.TextTable:
    header = [
        "mode",
        "size",
        "map",
        "flow out",
        "flow in",
        "unmap",
        "copies",
        "threads",
        "accelerated",
    ]
    rows = [
        [summary.MODE_NAMES[name], *_staging_row(*(mode.typical.phases[p] for p in MOVING))]
        for name, mode in found.modes.items()
        if mode.typical.phases.keys() >= set(MOVING)
        and not mode.typical.phases["restore"].direct.total
    ]
    return summary.TextTable(header, rows)


def _slowest_sentence(slowest: Sequence[SlowCall]) -> list[str]:
    return [
        f"The slowest single call is {call.name}: {text.duration(call.duration_ns)} in the "
        f"{call.phase} of cycle {call.cycle}."
        for call in slowest[:1]
    ]


def _slowest_table(slowest: Sequence[SlowCall], of_job: bool) -> summary.TextTable:
    rows = [
        [
            call.name,
            call.phase,
            f"{call.cycle} ({call.mode})",
            *[str(call.pid)] * of_job,
            text.duration(call.duration_ns),
        ]
        for call in slowest
    ]
    return summary.TextTable(["call", "phase", "cycle", *["pid"] * of_job, "time"], rows, 3)


def _ioctls(found: Comparison) -> list[dict[str, Any]]:
    """For each phase, the mean over the cycles that had it."""
    by_phase: dict[str, list[Bar]] = {}
    for bar in bars(found.capture, chosen=found.chosen):
        by_phase.setdefault(bar.phase, []).append(bar)
    sections = []
    for phase, group in by_phase.items():
        runs = max(1, sum(phase in cycle.phases for cycle in found.cycles))
        total_ns = sum(bar.total_ns for bar in group)
        rows = [
            [
                bar.name,
                f"{bar.calls / runs:.1f}".removesuffix(".0"),
                text.duration(bar.total_ns / runs),
                f"{bar.total_ns / max(total_ns, 1):.0%}",
            ]
            for bar in group
        ]
        header = ["ioctl", "calls", "total", "share"]
        sections.append(
            {
                "phase": phase,
                "runs": runs,
                "count": round(sum(bar.calls for bar in group) / runs),
                "time": text.duration(total_ns / runs),
                "first": summary.TextTable(header, rows[:8]),
                "more": summary.TextTable(header, rows[8:]),
            }
        )
    return sections


def _worth_explaining(found: Comparison, every: list[Explanation]) -> list[Explanation]:
    """Return the cycles that stand out most, and then each mode's median cycle."""
    apart = [one for one in every if one.siblings and one.stands_out]
    apart = sorted(apart, key=lambda one: -one.stands_out[0].lost_ns)[:_MOST_EXPLAINED]
    medians = {cycle.number for cycle in summary.shown_cycles(found)} - {e.cycle for e in apart}
    return apart + [one for one in every if one.cycle in medians and one.causes]


def _section(found: Comparison, file_name: str) -> dict[str, Any]:
    cycles, meta, explained = summary.shown_cycles(found), dict(found.meta), explanations(found)
    driver, slowest = found.meta.get("driver"), slowest_calls(found)
    return {
        "file": file_name,
        "subject": summary.subject(found.meta),
        "machine": summary.machine(found.meta),
        "selection": str(found.chosen.selection),
        "alarm": summary.alarm(found),
        "warnings": [each for each in summary.warnings(found) if each != summary.alarm(found)],
        "headline": summary.headline(found),
        "findings": summary.findings(found, explained) + _slowest_sentence(slowest),
        "stacks": _stacks([(summary.MODE_NAMES[cycle.mode], cycle) for cycle in cycles]),
        "modes": summary.modes_table(found),
        "about_rates": summary.about_rates(found),
        "has_link": "ceilings" in found.meta,
        "ranks": summary.ranks_table(found),
        "explained": _worth_explaining(found, explained),
        "cycles": summary.cycles_table(found, explained),
        "timeline": _chart(partial(cycle_plots.timeline, cycles)) if cycles else None,
        "phases": summary.phases_table(found),
        "slowest": _slowest_table(slowest, len(found.chosen.outline.pids) > 1),
        "rates": _chart(partial(cycle_plots.rates, found)),
        "staging": _staging_table(found),
        "direct": summary.direct_table(found),
        "remarks": summary.remarks(found),
        "ioctls": _ioctls(found),
        "table_notice": tables.notice(driver, tables.select(driver)),
        "facts": {label: meta.get(key, "unknown") for key, label in _FACTS.items()},
    }


def _comparison(captures: Sequence[Comparison]) -> dict[str, Any] | None:
    if not (entries := side_by_side.entries(captures)):
        return None
    return {
        "headline": side_by_side.headline(entries),
        "findings": side_by_side.findings(entries),
        "stacks": _stacks([(entry.label, entry.cycle) for entry in entries]),
        "times": side_by_side.times_table(entries),
        "parts": side_by_side.parts_table(entries),
    }


def _shown(value: object) -> object:
    """Spell out control characters, which could reorder or hide the text around them."""
    return text.printable(value) if type(value) is str else value


def _breakable(name: str) -> Markup:
    """Let a long name break between its words, which may end in `_` or be in camel case."""
    words = re.split(r"(?<=_)|(?<=[a-z]{2})(?=[A-Z][a-z])", text.printable(name))
    return Markup("<wbr>").join(map(escape, words))


def write(captures: Sequence[Comparison], path: Path, banner: str | None = None) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"breakable": _breakable, "duration": text.duration}
    environment.filters["cycles"] = cycles_text
    page = environment.get_template("page.html").render(
        sections=list(map(_section, captures, side_by_side.file_names(captures))),
        comparison=_comparison(captures),
        troubles=side_by_side.troubles(captures),
        banner=banner,
        mode_names=summary.MODE_NAMES,
        part_names=summary.PART_NAMES,
        part_colours=cycle_plots.PART_COLOURS,
    )
    with replacing(path, PAGE) as file:
        file.write(page.lstrip().encode(errors="backslashreplace"))
