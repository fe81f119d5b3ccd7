"""What the commands that change a process's state share."""

from __future__ import annotations

import math
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ckptscope.checkpoint.driver import backends
from ckptscope.cli import _arguments
from ckptscope.cli._output import note, print_json
from ckptscope.text import duration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.checkpoint.process import Process
    from ckptscope.checkpoint.transition.result import Result

_QUIET_S = 0.7  # a quicker command shows no bar, and does not pay for importing one


def add_backend(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        choices=backends.NAMES,
        help="use the service pipe or NVIDIA's API (default: $CKPTSCOPE_BACKEND, or by driver)",
    )


def add_target(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser)
    add_backend(parser)


def rows(result: Result) -> list[dict[str, object]]:
    """Return a JSON row for each process. `seconds` is the whole operation's."""
    return [{**member._asdict(), "seconds": result.seconds} for member in result.members]


def note_durations(result: Result) -> None:
    """Tell a person at a terminal how long it took. Scripts have the JSON."""
    if sys.stderr.isatty() and not any(member.error for member in result.members):
        parts = [f"{step} {duration(s * 1e9)}" for step, s in result.steps.items() if s >= 1e-3]
        detail = f": {', '.join(parts)}" if parts else ""
        note(f"The {result.operation} took {duration(result.seconds * 1e9)}{detail}.")


def add_stepped_target(parser: ArgumentParser) -> None:
    add_target(parser)
    _arguments.add_json(parser)


@contextmanager
def reported(args: Namespace, step: str) -> Iterator[Process]:
    """The process. With `--json`, its row is printed however the block ends."""
    from ckptscope.checkpoint.process import Process
    from ckptscope.interrupts import treat_all_as_ctrl_c

    if args.json:  # otherwise the signal itself ends us, once the process can be left
        treat_all_as_ctrl_c()
    process = Process(args.pid, backend=args.backend)
    try:
        with progress_bar(step):
            yield process
    finally:
        if process.result and process.result.members:
            if args.json:
                print_json(rows(process.result)[0])
            note_durations(process.result)


def add_device_map(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-d", "--device-map", metavar="OLD=NEW,...", help="restore onto other GPUs, by UUID"
    )


def add_wait(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--wait",
        nargs="?",
        type=_arguments.seconds,
        const=math.inf,
        default=0,
        metavar="SECONDS",
        help="wait for enough free GPU memory, this long or for ever",
    )


@contextmanager
def progress_bar(step: str) -> Iterator[Callable[[str, int, int], None]]:
    """On a terminal only. The driver reports no bytes, so the bar counts processes."""
    latest = [(step, 0, 1)]
    over = threading.Event()

    def draw() -> None:
        if over.wait(_QUIET_S):
            return
        try:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TimeElapsedColumn
        except ImportError:  # installed without dependencies
            return

        columns = ("{task.description}", BarColumn(), TimeElapsedColumn())
        with (
            suppress(OSError),
            Progress(*columns, console=Console(stderr=True), transient=True) as bar,
        ):
            task = bar.add_task(step, total=None)
            while not over.is_set():
                name, done, total = latest[0]
                label = f"{name}, {done} of {total} done" if total > 1 else name
                if 0 < done < total:
                    bar.update(task, description=label, completed=done, total=total)
                else:
                    bar.tasks[0].total = None  # it pulses
                    bar.update(task, description=label)
                over.wait(0.1)

    def tell(name: str, done: int, total: int) -> None:
        latest[0] = name, done, total

    thread = threading.Thread(target=draw)
    if sys.stderr and sys.stderr.isatty():
        thread.start()
    try:
        yield tell
    finally:
        over.set()
        if thread.is_alive():
            thread.join()
