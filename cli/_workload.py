"""The options that say what the built-in workload's memory holds."""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _arguments
from ckptscope.errors import UsageError
from ckptscope.experiments.measure.workload import Data


def configure(parser: ArgumentParser) -> None:
    for flag, meaning in (
        ("--zeros", "make this much of the workload's data zeros, in unaligned runs"),
        ("--unchanged", "leave this much of it the same from one cycle to the next"),
    ):
        parser.add_argument(
            flag, type=_arguments.whole_number(0), default=0, metavar="PERCENT", help=meaning
        )


def data(args: Namespace) -> Data:
    if args.zeros >= 100:
        raise UsageError("--zeros must be below 100")
    if args.unchanged > 100:
        raise UsageError("--unchanged must be at most 100")
    return Data(args.zeros / 100, args.unchanged / 100)
