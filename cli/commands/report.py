"""Summarise captures, and write them up as one self-contained HTML page.

Example: ckptscope report stock.ckpt fast.ckpt -o report.html
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ckptscope.analysis.cycles import Comparison
from ckptscope.analysis.report import summary
from ckptscope.cli import _arguments
from ckptscope.cli._output import print_json
from ckptscope.cli._summary import print_summary, write_report
from ckptscope.files import check_output
from ckptscope.tracer.capture.reader import CaptureFile


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "captures", type=Path, nargs="+", metavar="CAPTURE", help="each gets a section"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.html", help="write the page")
    _arguments.add_json(parser)


def run(args: Namespace) -> None:
    if args.output:
        check_output(args.output, *args.captures)
    captures = [Comparison(CaptureFile(path)) for path in args.captures]
    if args.output:
        write_report(captures, args.output)
    if args.json:
        print_json([summary.as_json(found) for found in captures])
        return
    for index, found in enumerate(captures):
        print(end="\n" if index else "")
        print_summary(found)
