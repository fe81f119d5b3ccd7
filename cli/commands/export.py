"""Write a capture as CSV, Parquet, raw JSON Lines or a Perfetto trace.

csv and parquet have one row for each decoded call. jsonl has the raw bytes, and `ckptscope import`
reads it back. perfetto opens at ui.perfetto.dev.

Example: ckptscope export cycle.ckpt --format jsonl --scrub -o shared.jsonl
"""

import argparse
from pathlib import Path

from ckptscope.analysis.export.formats import FORMATS, export
from ckptscope.cli._notices import reading
from ckptscope.cli._output import note
from ckptscope.cli._selection import add_selection, selection
from ckptscope.errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("capture", type=Path, metavar="CAPTURE", help="the capture to read")
    parser.add_argument("--format", choices=FORMATS, help="by default, the output's suffix")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write"
    )
    parser.add_argument(
        "--scrub",
        action="store_true",
        help="remove command lines, paths, GPU identifiers and bytes that are not understood",
    )
    add_selection(parser)


def run(args: argparse.Namespace) -> None:
    chosen = args.format or args.output.suffix.lower().removeprefix(".")
    if chosen not in FORMATS:
        raise UsageError(f"choose a --format: {', '.join(FORMATS)}")
    with reading(args.capture) as capture:
        export(capture, args.output, chosen, args.scrub, selection(args))
    note(f"Wrote {args.output}.")
