"""Print a capture's calls, decoded, one on each line.

A line has the seconds since the first call, the thread, the phase, the call, its result and its
duration. `a=1=>2` is a field that the call changed; `a=>2` was zero before it.
Each filter may be repeated, or given a list with commas. A capture from `trace --stacks` also
shows the places in libcuda that made each ioctl.

Example: ckptscope show cycle.ckpt --phase restore --name 'UVM_*' --min-duration 1ms
"""

import argparse
import json
import re
import sys
from pathlib import Path

from ckptscope.analysis.calls import FAILED, Filter, first_start_ns, selected_calls
from ckptscope.cli._calls import Presenter, wants_colour
from ckptscope.cli._notices import reading
from ckptscope.cli._output import note, until_unread
from ckptscope.cli._selection import add_selection, selection, words
from ckptscope.errors import UsageError
from ckptscope.nvheaders import tables

_UNITS = {"ns": 1, "us": 1e3, "µs": 1e3, "μs": 1e3, "ms": 1e6, "s": 1e9}


def _duration(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,18}\.?[0-9]*|\.[0-9]+) ?(\D+)", text.strip())
    if not found or found[2] not in _UNITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 50us, 1ms or 2s")
    return min(round(float(found[1]) * _UNITS[found[2]]), 1 << 62)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("capture", type=Path, metavar="CAPTURE", help="the capture to read")
    for flag, about in {
        "--name": "a control, class, escape, UVM command or call such as mmap; * matches anything",
        "--status": f"a status such as NV_ERR_NO_MEMORY, or `{FAILED}` for any failure",
    }.items():
        parser.add_argument(flag, type=words, action="extend", default=[], help=about)
    parser.add_argument(
        "--min-duration", type=_duration, default=0, metavar="TIME", help="such as 50us or 1ms"
    )
    parser.add_argument(
        "--undecoded", action="store_true", help="only calls left unnamed or raw, with the reason"
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="also zero fields, and whole arrays"
    )
    parser.add_argument(
        "--disassemble", action="store_true", help="the instructions around each call site"
    )
    add_selection(parser)
    parser.add_argument("--json", action="store_true", help="print one object a line")


def _statuses(asked: list[str], table: tables.Table) -> list[str]:
    known = {name.upper(): name for name in (FAILED, *table.statuses.values())}
    if wrong := [name for name in asked if name.upper() not in known]:
        raise UsageError(
            f"{wrong[0]!r} is not a status. Give one such as NV_OK or NV_ERR_NO_MEMORY, "
            f"or `{FAILED}`."
        )
    return [known[name.upper()] for name in asked]


def run(args: argparse.Namespace) -> None:
    with reading(args.capture) as capture, until_unread():
        table = tables.select(capture.meta.get("driver"))
        wanted = Filter(
            (), args.name, _statuses(args.status, table), args.min_duration, args.undecoded
        )
        found = selected_calls(capture, wanted, selection(args))
        processes, colour = capture.meta.get("processes", []), wants_colour(sys.stdout)
        presenter = Presenter(table, processes, colour, args.verbose, args.disassemble)
        presenter.formatter.start_at(first_start_ns(capture))
        encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
        first = True
        for call in found:
            print(
                encode(presenter.as_json(call)) if args.json else presenter.text(call), flush=first
            )
            first = False
        if first:
            note("No call matches. `ckptscope hist` lists the capture's phases and names.")
        elif args.disassemble and not presenter.saw_stack:
            note("These calls have no call sites. Record ioctls with `ckptscope trace --stacks`.")
        for path in presenter.sites.unusable:
            note(f"{path} is missing here or is another build, so its call sites have no names.")
