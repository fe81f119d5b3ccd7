"""Find the command, run it, and turn failures into a message and an exit status.

A command is a module in `commands` with a docstring (a summary line, then its help and an example),
`configure(parser)` and `run(args) -> int | None`. Only the one that is called gets imported.
"""

import argparse
import importlib
import os
import sys

from ckptscope.cli._output import note, prepare_streams
from ckptscope.errors import Error, UsageError

_FOLDER = os.path.join(os.path.dirname(__file__), "commands")


def commands() -> list[str]:
    files = os.listdir(_FOLDER)
    return sorted(name[:-3] for name in files if name.endswith(".py") and name[0] != "_")


def _overview() -> argparse.ArgumentParser:
    from importlib.metadata import version

    parser = argparse.ArgumentParser(
        prog="ckptscope",
        description="See, drive and speed up NVIDIA's CUDA checkpoint and restore.",
        epilog="Example: ckptscope demo",
    )
    parser.add_argument("--version", action="version", version=f"ckptscope {version('ckptscope')}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in commands():
        with open(os.path.join(_FOLDER, f"{name}.py"), encoding="utf-8") as source:
            choices.add_parser(name, help=source.readline().strip('"\n'))
    return parser


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] not in commands():
        overview = _overview()
        overview.parse_args(argv or ["--help"])
        overview.error("the command must come first")
    command = importlib.import_module(f"ckptscope.cli.commands.{argv[0]}")
    parser = argparse.ArgumentParser(
        prog=f"ckptscope {argv[0]}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.configure(parser)
    try:
        status: int | None = command.run(parser.parse_args(argv[1:]))
    except UsageError as error:
        parser.print_usage(sys.stderr)
        note(f"{parser.prog}: error: {error}")
        return 2
    sys.stdout.flush()
    return status or 0


def main(argv: list[str] | None = None) -> int:
    prepare_streams()
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except Error as error:
        note(str(error))
    except BrokenPipeError:  # the reader has seen enough
        return 0
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        note(f"{error.strerror or error}{where}. Fix that and run the command again.")
    except KeyboardInterrupt as interrupt:
        note(str(interrupt) or "Interrupted.")
        return 130
    return 1
