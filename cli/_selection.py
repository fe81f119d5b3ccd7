"""The flags that choose part of a capture, alike in every command that reads one."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from ckptscope.analysis.outline import ALL_MODES
from ckptscope.analysis.selection import Selection

_LONGEST_RANGE = 100_000


def words(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for word in words(text):
        found = re.fullmatch(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", word)
        if not found or not 0 <= int(found[2] or found[1]) - int(found[1]) < _LONGEST_RANGE:
            raise ArgumentTypeError(f"{word!r} is not a number such as 3, or a range such as 2-5")
        numbers += range(int(found[1]), int(found[2] or found[1]) + 1)
    return numbers


def add_selection(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "selection", "Each may be repeated, or given a list with commas."
    ).add_argument
    for flag, parse, metavar, about in (
        ("--cycle", _numbers, "N", "a cycle, counted from 1, or a range such as 2-5"),
        ("--mode", words, "MODE", f"the cycles that ran this way: {', '.join(ALL_MODES)}"),
        (
            "--phase",
            words,
            "NAME[:N]",
            "such as lock, checkpoint, restore or running; restore:2 is each process's second",
        ),
        ("--pid", _numbers, "PID", "one process of a job"),
    ):
        add(flag, type=parse, action="extend", metavar=metavar, help=about)


def selection(args: Namespace) -> Selection:
    return Selection.of(args.cycle, args.mode, args.phase, args.pid)
