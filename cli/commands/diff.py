"""Compare two captures, or two cycles of one: calls, order, sizes, arguments and times.

Handles and addresses are ignored. `*` marks a name whose calls differ; `-` and `+` are calls that
only A or only B made at that place; `~` is a field that differs. Without B, give two cycles, two
modes or two pids to compare. The exit status is 0 whether or not anything differs.

Example: ckptscope diff stock.ckpt fast.ckpt
Example: ckptscope diff cycle.ckpt --cycle 3,6 --phase restore
"""

import argparse
import json
from contextlib import nullcontext
from pathlib import Path

from ckptscope.analysis.diff.comparison import compare
from ckptscope.cli import _diff
from ckptscope.cli._arguments import add_json, whole_number
from ckptscope.cli._notices import reading
from ckptscope.cli._output import note
from ckptscope.cli._selection import add_selection, selection

_MOST_INDENTED = 200  # phases: Python indents JSON ten times as slowly as it writes it


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="the first capture")
    parser.add_argument("b", type=Path, nargs="?", metavar="B", help="the second capture")
    parser.add_argument(
        "--against",
        type=whole_number(1),
        metavar="N",
        help="compare the one --cycle of A with cycle N of B",
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="every name, change of order and field"
    )
    add_selection(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    with reading(args.a) as a, reading(args.b, a) if args.b else nullcontext() as b:
        diff = compare(a, b, selection(args), args.against)
    for warning in diff.warnings:
        note(warning)
    if args.json:
        indent = 2 if len(diff.phases) <= _MOST_INDENTED else None
        print(json.dumps(_diff.as_json(diff), indent=indent))
    else:
        _diff.print_diff(diff, args.verbose)
