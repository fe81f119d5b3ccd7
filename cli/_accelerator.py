"""The options that `run` and `boost` share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ckptscope.checkpoint.shim.options import Options
from ckptscope.cli import _arguments
from ckptscope.errors import UsageError


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--keep",
        action="store_true",
        help="keep the host's copy after a restore, which makes the next checkpoint faster",
    )
    add(
        "--threads",
        type=_arguments.whole_number(1),
        metavar="N",
        help="use at most this many threads (default: as affinity and CPU quota allow)",
    )
    add("--skip-zeros", action="store_true", help="pages of zeros take no host memory")
    add(
        "--spill",
        type=Path,
        metavar="DIR",
        help="what exceeds --max-ram goes to a private file here",
    )
    add("--max-ram", type=_arguments.size, metavar="SIZE", help="the most that an image may take")
    add("--store", metavar="DIR", help="images go to a store here, and not to RAM")


def options(args: Namespace, direct: bool = False) -> Options:
    if (args.spill is None) != (args.max_ram is None):
        raise UsageError("--spill and --max-ram go together")
    if args.keep and (args.skip_zeros or args.spill):
        raise UsageError("--keep spends memory that --skip-zeros and --spill are to save")
    return Options(
        args.keep, args.threads, args.skip_zeros, args.spill, args.max_ram, args.store, direct
    )
