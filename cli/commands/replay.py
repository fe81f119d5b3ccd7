"""Drive a capture's commands again on a process, and compare the calls and the times.

The process keeps its own accelerator settings, so a stock capture can be replayed on a fast
process. It is running again afterwards, whatever state the recording ends in.

Example: ckptscope replay cycle.ckpt --pid 4121
"""

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ckptscope import text
from ckptscope.analysis.replay import compare, script_of
from ckptscope.cli import _arguments
from ckptscope.cli._notices import reading
from ckptscope.cli._output import note, print_json, print_table
from ckptscope.errors import UsageError
from ckptscope.experiments.replay import replay
from ckptscope.files import check_output
from ckptscope.interrupts import treat_all_as_ctrl_c
from ckptscope.tracer.capture.reader import CaptureFile


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("capture", type=Path, metavar="CAPTURE", help="the recording")
    _arguments.add_pid(parser)
    add("-o", "--output", type=Path, metavar="CAPTURE", help="keep the capture of the replay")
    _arguments.add_json(parser)


def _row(phase: dict[str, Any]) -> list[str]:
    then, now = phase["recorded"], phase["replayed"]

    def both(key: str, show: Any) -> str:
        cells = ["-" if not side[key] else show(side[key]) for side in (then, now)]
        return " -> ".join(dict.fromkeys(cells))

    return [
        phase["phase"],
        both("mode", str),
        both("duration_ns", text.duration),
        f"{now['duration_ns'] / max(then['duration_ns'], 1):.2f}x",
        both("ioctls", str),
        both("bytes", text.size),
        both("share_of_link", "{:.0%}".format),
    ]


def _print(found: dict[str, Any]) -> None:
    print("Recorded -> replayed. The link is each machine's own rate for pinned copies.\n")
    header = ("phase", "mode", "time", "as long", "ioctls", "moved", "of the link")
    print_table(header, map(_row, found["phases"]), left=2)
    print()
    if changes := found["calls"]:
        print_table(list(changes[0]), ([*map(str, each.values())] for each in changes), left=2)
    else:
        print("Each call was made as often as in the recording.")


def run(args: Namespace) -> None:
    if args.output:
        check_output(args.output, args.capture)
        if args.output.exists() and not args.output.is_file():
            raise UsageError(f"{args.output} is not a regular file; name one for the capture")
    with reading(args.capture) as recorded:
        script = script_of(recorded)
    for remark in script.remarks:
        note(remark)
    treat_all_as_ctrl_c()
    with tempfile.TemporaryDirectory(prefix="ckptscope-") as scratch:
        output = args.output or Path(scratch, "replay.ckpt")
        replay(script.commands, args.pid, output, note)
        found = compare(script.commands, recorded, CaptureFile(output))
    if args.json:
        print_json(found)
    else:
        _print(found)
