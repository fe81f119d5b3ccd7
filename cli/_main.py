"""Find the command, run it, and turn failures into a message and an exit status.

A command is a module in `commands` with a docstring (a summary line, then its help and an example),
`configure(parser)` and `run(args) -> int | None`. Only the one that is called gets imported.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from contextlib import suppress

from ckptscope.cli._output import flush, has_printed, note, prepare_streams, print_json
from ckptscope.cli._remedies import use_flags_of, worded
from ckptscope.cli._startup import quick_imports
from ckptscope.errors import Error, NotInstalled, UsageError, code_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_SIGNS_OF_A_LIMIT = (  # in the ImportError or RuntimeError that a cap on memory brings
    "failed to map segment",
    "cannot allocate memory",
    "Cannot allocate memory",
    "can't start new thread",
    "can't allocate",
)
_FOLDER = os.path.join(os.path.dirname(__file__), "commands")


def commands() -> list[str]:
    files = os.listdir(_FOLDER)
    return sorted(name[:-3] for name in files if name.endswith(".py") and name[0] != "_")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Measures the terminal itself: argparse would import `shutil` for that, on every start."""

    def __init__(self, prog: str) -> None:
        columns = os.environ.get("COLUMNS", "")
        width = int(columns) if columns.isdecimal() else 0
        with suppress(OSError):
            width = width or os.get_terminal_size(1).columns
        super().__init__(prog, width=(width or 80) - 2)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise UsageError(message)


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] not in commands():
        from ckptscope.cli import _overview

        overview = _overview.parser(commands())
        overview.parse_args(argv or ["--help"])
        overview.error("the command must come first")
    with quick_imports():
        command = importlib.import_module(f"ckptscope.cli.commands.{argv[0]}")
    parser = _Parser(
        prog=f"ckptscope {argv[0]}",
        description=command.__doc__,
        formatter_class=_Formatter,
        allow_abbrev=False,
    )
    command.configure(parser)
    use_flags_of(parser)
    args = parser.parse_args(argv[1:])
    try:
        status: int | None = command.run(args)
    except UsageError:
        parser.print_usage(sys.stderr)
        raise
    return status or 0


def _dispatch_if_installed(argv: list[str]) -> int:
    try:
        return _dispatch(argv)
    except ModuleNotFoundError as error:
        if not error.name or error.name.startswith("ckptscope"):
            raise
        raise NotInstalled(
            f"This command needs {error.name}, which is not installed. "
            "Install ckptscope with its dependencies: pip install .",
        ) from None


def _describe(error: BaseException) -> tuple[str, int] | None:
    """Return the message and the exit status, or None for what can only be a bug of ours."""
    if isinstance(error, Error):
        return worded(error), 2 if isinstance(error, UsageError) else 1
    if isinstance(error, KeyboardInterrupt):
        cause = error.__cause__
        return worded(cause if isinstance(cause, Error) else error) or "Interrupted.", 130
    if isinstance(error, OSError):
        where = f" ({error.filename})" if error.filename else ""
        return f"{error.strerror or error}{where}. Fix that and run the command again.", 1
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in _SIGNS_OF_A_LIMIT):
        detail = f" ({str(error).splitlines()[-1]})" if str(error) else ""
        return f"ckptscope itself ran out of memory{detail}. Raise its limit; see `ulimit -a`.", 1
    return None


def _wants_json(argv: list[str]) -> bool:
    return "--json" in argv[: argv.index("--") if "--" in argv else None]


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    prepare_streams()
    try:
        try:
            status = _dispatch_if_installed(argv)
        except SystemExit:  # after the help
            flush()
            raise
        flush()
        return status
    except BrokenPipeError:  # the reader has seen enough
        return 0
    except (Exception, KeyboardInterrupt) as error:
        if not (described := _describe(error)):
            raise
        message, status = described
        note(f"ckptscope {argv[0]}: error: {message}" if status == 2 else message)
        with suppress(OSError, MemoryError):
            if _wants_json(argv) and not has_printed():
                print_json({"error": message, "code": code_of(error)})
            sys.stdout.flush()
        return status
