"""Make a capture from raw JSON Lines, or from what an interrupted recording left.

FILE is JSON Lines (plain, gzip or xz), or the folder of an interrupted recording.

Example: ckptscope import calls.jsonl.xz -o calls.ckpt
"""

import argparse
from pathlib import Path

from ckptscope.cli._output import note


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="what to read")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="CAPTURE", help="the capture to write"
    )


def run(args: argparse.Namespace) -> None:
    if args.file.is_dir():
        from ckptscope.tracer.segments import recover

        recover(args.file, args.output)
        note(f"Wrote {args.output}.")
        return
    from ckptscope.tracer.capture.jsonl import import_jsonl

    imported = import_jsonl(args.file, args.output)
    if imported.ignored_keys:
        note(f"Ignored unknown keys: {', '.join(map(repr, imported.ignored_keys))}.")
    note(f"Wrote {imported.calls} records to {args.output}.")
