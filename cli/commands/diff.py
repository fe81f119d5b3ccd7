"""Compare two captures, phase by phase: calls, order, sizes and times.

Handles and addresses are ignored. `*` marks a name whose count, sizes or failures differ; `-` and
`+` are calls that only A or only B made at that place. The exit status is 0 either way.

Example: ckptscope diff stock.ckpt fast.ckpt
"""

import argparse
from pathlib import Path

from ckptscope.analysis.diff import compare
from ckptscope.cli import _diff
from ckptscope.cli._arguments import add_json
from ckptscope.cli._notices import reading
from ckptscope.cli._output import note, print_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="the first capture")
    parser.add_argument("b", type=Path, metavar="B", help="the second capture")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="every name, and every change of order"
    )
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    with reading(args.a) as a, reading(args.b) as b:
        diff = compare(a, b)
    for warning in diff.warnings:
        note(warning)
    if args.json:
        print_json(_diff.as_json(diff))
    else:
        _diff.print_diff(diff, args.verbose)
