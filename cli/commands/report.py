"""Summarise captures, and write them up as one self-contained HTML page.

With several captures, the summary and the page begin by comparing them with the first.

Example: ckptscope report stock.ckpt fast.ckpt -o report.html
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ckptscope.analysis.report.data import as_json
from ckptscope.analysis.report.reports import read_and_write
from ckptscope.cli._arguments import add_json
from ckptscope.cli._output import note, print_json
from ckptscope.cli._selection import add_selection, selection
from ckptscope.cli._summary import print_summaries


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "captures", type=Path, nargs="+", metavar="CAPTURE", help="each gets a section"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.html", help="write the page")
    add_selection(parser)
    add_json(parser)


def run(args: Namespace) -> None:
    captures = read_and_write(args.captures, args.output, selection(args))
    if args.output:
        note(f"Wrote {args.output}.")
    if args.json:
        print_json(list(map(as_json, captures)))
    else:
        print_summaries(captures)
