"""Summarise captures, and write them up: the library's side of `ckptscope report`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptscope.analysis.breakdown import MOVING
from ckptscope.analysis.cycles import Comparison, Cycle
from ckptscope.analysis.explain.explanation import explanations
from ckptscope.analysis.report import side_by_side, summary
from ckptscope.analysis.selection import Names, Numbers, Selection
from ckptscope.errors import UsageError
from ckptscope.files import PAGE, check_output
from ckptscope.tracer.capture.reader import CaptureFile


@dataclass(frozen=True)
class CycleTimes:
    """One cycle of a process, or of a whole job."""

    cycle: int  # its number in the capture, from 1
    mode: str
    pids: list[int]
    size_bytes: int
    checkpoint_ns: int
    restore_ns: int
    total_ns: int  # checkpoint and restore together
    verified: bool | None  # None: its data was not checked
    ranks: list["CycleTimes"]  # one for each process of a job; empty for a single process


@dataclass(frozen=True)
class Summary:
    """What one capture shows."""

    path: Path
    headline: str
    findings: list[str]
    warnings: list[str]
    cycles: list[CycleTimes]
    modes: dict[str, CycleTimes]  # the median of the complete cycles of each mode


@dataclass(frozen=True)
class Report:
    """What `report` found. With several captures, the headline compares them."""

    headline: str
    findings: list[str]
    captures: list[Summary]
    page: Path | None  # where the HTML was written


def _times(cycle: Cycle) -> CycleTimes:
    ranks = [_times(cycle.of_rank(pid)) for pid in cycle.ranks if len(cycle.ranks) > 1]
    out_ns, back_ns = map(cycle.way_ns, MOVING)
    who = cycle.number, cycle.mode, list(cycle.ranks)
    return CycleTimes(
        *who, cycle.size_bytes, out_ns, back_ns, cycle.moving_ns, cycle.verified, ranks
    )


def _summary(found: Comparison) -> Summary:
    return Summary(
        found.capture.path,
        summary.headline(found),
        summary.findings(found, explanations(found)),
        summary.warnings(found),
        list(map(_times, found.cycles)),
        {name: _times(mode.typical) for name, mode in found.modes.items()},
    )


def read_and_write(
    paths: Sequence[Path], output: Path | None, selection: Selection
) -> list[Comparison]:
    """Read the captures, and write their page if there is an `output`."""
    if output:
        check_output(output, *paths, kind=PAGE)
    captures = [Comparison(CaptureFile(path), selection) for path in paths]
    if output:
        from ckptscope.analysis.report import page  # matplotlib takes half a second to load

        page.write(captures, output)
    return captures


def report(
    *captures: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    cycle: Numbers = None,
    mode: Names = None,
    phase: Names = None,
    pid: Numbers = None,
) -> Report:
    """Summarise one capture, or compare several with the first.

    Returns a `Report` with the findings as sentences, and the times of every cycle. With `output`
    it also writes them there as one self-contained HTML page, which never replaces a file of
    another kind.

    `cycle` (from 1), `mode`, `phase` and `pid` each take one value or several, and choose what is
    reported of every capture. Raises `Error` if a file is no capture, or lacks what was chosen.
    """
    if not captures:
        raise UsageError("A report needs at least one capture.")
    page = None if output is None else Path(output)
    found = read_and_write(list(map(Path, captures)), page, Selection.of(cycle, mode, phase, pid))
    summaries = list(map(_summary, found))
    headline, findings = summaries[0].headline, summaries[0].findings
    if entries := side_by_side.entries(found):
        headline, findings = side_by_side.headline(entries), side_by_side.findings(entries)
    return Report(headline, side_by_side.troubles(found) + findings, summaries, page)
