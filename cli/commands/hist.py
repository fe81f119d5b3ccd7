"""Count and time a capture's ioctls, phase by phase.

Calls outside a checkpoint cycle are in the phase `running`.

Example: ckptscope hist cycle.ckpt --by escape
"""

import argparse
from pathlib import Path

from ckptscope import text
from ckptscope.analysis.histograms import COLUMNS, bars
from ckptscope.analysis.outline import Outline
from ckptscope.analysis.selection import Chosen
from ckptscope.cli._notices import reading
from ckptscope.cli._output import note, print_json, print_table
from ckptscope.cli._selection import add_selection, selection
from ckptscope.decoders.names import GROUPINGS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("capture", type=Path, metavar="CAPTURE", help="the capture to read")
    parser.add_argument(
        "--by",
        choices=GROUPINGS,
        default="name",
        help="escape: every ioctl, UVM's too; control or class: only those calls; "
        "name (the default): the control, the class, or else the escape",
    )
    add_selection(parser)
    parser.add_argument("--json", action="store_true", help="print an array of objects")


def run(args: argparse.Namespace) -> None:
    with reading(args.capture) as capture:
        found = bars(capture, args.by, Chosen(Outline(capture), selection(args)))
    if args.json:
        print_json([dict(zip(COLUMNS, bar, strict=True)) for bar in found])
        return
    if not found:
        note("The capture has no such ioctls.")
        return
    by_phase: dict[str, list[tuple[str, int, int]]] = {}
    for bar in found:
        by_phase.setdefault(bar.phase, []).append((bar.name, bar.calls, bar.total_ns))
    rows = []
    for phase, group in by_phase.items():
        whole = ("(all)", sum(bar[1] for bar in group), sum(bar[2] for bar in group))
        for name, count, total in (whole, *group):
            times = text.duration(total), text.duration(total / count)
            rows.append((phase, name, str(count), *times, f"{total / (whole[2] or 1):.1%}"))
    print_table(("phase", args.by, "count", "total", "mean", "share"), rows, left=2)
