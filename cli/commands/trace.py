"""Record a program's calls into the driver, and those of its children.

The program's exit status and signals are passed on. With --pid, a running process is recorded
until it exits or you press Ctrl-C; if it lacks the shim, Frida loads that first.

Example: ckptscope trace -o serve.ckpt -- python serve.py
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ckptscope.checkpoint.accelerator import attach, preload
from ckptscope.checkpoint.driver import control, service
from ckptscope.checkpoint.errors import Unreachable
from ckptscope.checkpoint.host import child
from ckptscope.cli import _arguments
from ckptscope.cli._output import note
from ckptscope.errors import UsageError
from ckptscope.interrupts import Deferred

if TYPE_CHECKING:
    from ckptscope.tracer.recording import Recording


def configure(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser, required=False)
    _arguments.add_tree(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="CAPTURE", help="the capture to write"
    )
    parser.add_argument("--fast", action="store_true", help="also accelerate the program")
    parser.add_argument("--live", action="store_true", help="also print each call, to stderr")
    parser.add_argument(
        "--stacks", action="store_true", help="record the places in libcuda that make each ioctl"
    )
    _arguments.add_program(parser)


def _report(calls: int, output: Path) -> None:
    from ckptscope.tracer.capture.reader import CaptureFile

    note(f"Recorded {calls} calls in {output}.")
    if not calls:
        note("The program did not use libcuda, or it does not take LD_PRELOAD.")
    if output.is_file():
        for warning in CaptureFile(output).warnings:
            note(warning)


@contextmanager
def _following(
    recorded: "Recording", live: bool, interrupted: Callable[[], bool]
) -> Iterator[Callable[[], None]]:
    """Gives what to call now and then."""
    if not live:
        yield lambda: None
        return
    from ckptscope.cli._live import Live

    with closing(Live(recorded)) as printer:
        yield printer.catch_up
        printer.finish(interrupted)


def _set_stacks(pid: int, wanted: bool) -> None:
    with suppress(Unreachable):  # it has exited
        control.ask_shim(pid, {"CKPTSCOPE_STACKS": str(int(wanted))})


def _trace_processes(pids: list[int], args: Namespace) -> None:
    from ckptscope.tracer import recording

    with Deferred() as interrupt:
        with recording.of_processes(pids, args.output) as recorded, ExitStack() as stack:
            for pid in pids if args.stacks else ():
                if not recorded.borrowed:  # that other recording may want them too
                    stack.callback(_set_stacks, pid, False)
                _set_stacks(pid, True)
            note(f"Recording process {', '.join(map(str, pids))}. Press Ctrl-C to stop.")
            with _following(
                recorded, args.live, lambda: interrupt.pending is not None
            ) as meanwhile:
                while not interrupt.pending and any(map(service.find_service_thread, pids)):
                    time.sleep(0.1)
                    meanwhile()
        interrupt.pending = None  # here it is the normal way to end
    _report(recorded.calls, args.output)


def _trace_program(command: list[str], args: Namespace) -> int:
    preload.check_program(command)
    mask = child.hold_signals()
    from ckptscope.tracer import recording

    with recording.for_launch(args.output, command) as recorded:
        switches = {"CKPTSCOPE_FAST": args.fast, "CKPTSCOPE_STACKS": args.stacks}
        settings = recorded.settings | {name: str(int(on)) for name, on in switches.items()}
        with _following(recorded, args.live, child.told_to_stop) as meanwhile:
            status = child.run(command, preload.environment(settings), mask, meanwhile)
        recorded.meta |= {
            "clean": status >= 0,
            "ended": f"the program {child.describe_end(status)}",
        }
    _report(recorded.calls, args.output)
    return status if status >= 0 else child.die_by(-status)


def run(args: Namespace) -> int:
    command = _arguments.program(args, required=args.pid is None)
    if args.pid is None:
        if args.tree:
            raise UsageError("--tree goes with --pid: a program's children are always recorded")
        return _trace_program(command, args)
    if command or args.fast:
        raise UsageError("--pid records a process as it is: leave out the program and --fast")
    _trace_processes(attach.cuda_processes(args.pid, args.tree), args)
    return 0
