"""Say why a cycle took as long as it did, and what to change.

It ranks what a cycle lost against its siblings, which are the cycles of the same mode and size, and
then what it lost against the link. Without --cycle, it gives the cycles that stand out, the worst
first, and then the median cycle of each mode. --json has every cycle.

Example: ckptscope explain cycle.ckpt --cycle 6
"""

import textwrap
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from ckptscope import text
from ckptscope.analysis.cycles import Comparison, Cycle
from ckptscope.analysis.explain.explanation import (
    Cause,
    Explanation,
    cycles_text,
    explained,
    listed,
    stopped_phases,
)
from ckptscope.analysis.report import summary
from ckptscope.cli._arguments import add_json
from ckptscope.cli._output import note, print_json
from ckptscope.cli._selection import add_selection, selection
from ckptscope.tracer.capture.reader import CaptureFile

_MOST_CYCLES = 5


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("capture", type=Path, metavar="CAPTURE", help="the capture to read")
    add_selection(parser)
    add_json(parser)


def _print_causes(heading: str, causes: list[Cause], of_job: bool) -> None:
    if causes:
        print(heading)
    for rank, cause in enumerate(causes, 1):
        whose = f" (pid {cause.pid})" if of_job else ""
        print(f"  {rank}. {cause.title}: {cause.lost_ns / 1e6:.1f} ms{whose}")
        for line in (cause.evidence, f"To change: {cause.advice}"):
            wrapped = textwrap.wrap(text.printable(line), 92, break_on_hyphens=False)
            print(*(f"     {part}" for part in wrapped), sep="\n")


def _took(one: Explanation, cycle: Cycle) -> str:
    """Say what the total covers, which is less if phases were selected or never came."""
    names, total = stopped_phases(cycle), text.duration(one.total_ns)
    if cycle.complete and {"lock", "unlock"} < set(names) and len(cycle.timed) > 1:
        return f"Cycle {one.cycle} ({one.mode}) took {total} with lock and unlock"
    what = f"its {text.printable(listed(names))}" if names else "phases that stop the program"
    how = one.mode if cycle.complete else "incomplete"
    return f"Cycle {one.cycle} ({how}) took {total} in {what}"


def _print_cycle(one: Explanation, cycle: Cycle) -> None:
    took = _took(one, cycle)
    shared = [cause for cause in one.causes if cause not in one.stands_out]
    if one.siblings_ns is None:
        print(f"{took}. The capture has no other like it.")
    else:
        print(f"{took}, against {text.duration(one.siblings_ns)} for {cycles_text(one.siblings)}.")
    if not one.stands_out:
        print("Nothing stands out.")
    against = "its siblings" if one.siblings else "the link"
    _print_causes(f"What it lost against {against}:", one.stands_out, len(one.pids) > 1)
    _print_causes("What it lost against the link, as its siblings do:", shared, len(one.pids) > 1)


def _print_overview(found: Comparison, every: list[Explanation]) -> None:
    apart = sorted((one for one in every if one.stands_out), key=lambda e: -e.stands_out[0].lost_ns)
    cycles = {cycle.number: cycle for cycle in found.cycles}
    for one in apart[:_MOST_CYCLES]:
        _print_cycle(one, cycles[one.cycle])
        print()
    if more := sorted(one.cycle for one in apart[_MOST_CYCLES:]):
        print(f"Less was lost in {cycles_text(more)}: see --cycle.")
    if incomplete := [cycle.number for cycle in found.cycles if not cycle.complete]:
        print(f"{cycles_text(incomplete).capitalize()} did not complete.")
    if quiet := [one for one in every if not one.stands_out and cycles[one.cycle].complete]:
        print(f"Nothing stands out in {cycles_text([one.cycle for one in quiet])}.")
    medians = [mode.typical.number for mode in found.modes.values()]
    for one in quiet:
        if one.cycle in medians and one.causes:
            heading = f"\nWhat {one.mode} cycles lose against the link, going by cycle {one.cycle}:"
            _print_causes(heading, one.causes, len(one.pids) > 1)


def run(args: Namespace) -> None:
    found, every = explained(CaptureFile(args.capture), selection(args))
    for warning in summary.warnings(found):
        note(warning)
    if args.json:
        print_json([asdict(one) | {"stands_out": bool(one.stands_out)} for one in every])
    elif args.cycle or len(every) == 1:
        for index, (one, cycle) in enumerate(zip(every, found.cycles, strict=True)):
            print(end="\n" if index else "")
            _print_cycle(one, cycle)
    else:
        _print_overview(found, every)
