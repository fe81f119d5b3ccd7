"""Record a program's calls into the driver, and those of its children.

The program's exit status and signals are passed on. With --pid, a running process is recorded
until it exits or you press Ctrl-C; if it lacks the shim, Frida loads that first.

Example: ckptscope trace -o serve.ckpt -- python serve.py
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.host import child
from ckptscope.checkpoint.shim import attach, preload
from ckptscope.cli import _arguments
from ckptscope.cli._output import note
from ckptscope.errors import UsageError
from ckptscope.interrupts import Deferred

if TYPE_CHECKING:
    from ckptscope.tracer.recording import Recording
    from ckptscope.tracer.tracing import Trace


def configure(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser, required=False)
    _arguments.add_tree(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="CAPTURE", help="the capture to write"
    )
    parser.add_argument("--fast", action="store_true", help="also accelerate the program")
    parser.add_argument("--direct", action="store_true", help="do so with the direct path")
    parser.add_argument("--live", action="store_true", help="also print each call, to stderr")
    parser.add_argument(
        "--stacks", action="store_true", help="record the places in libcuda that make each ioctl"
    )
    _arguments.add_program(parser)


def _report(traced: "Trace") -> None:
    if not traced.written:
        note(f"The program failed before it used libcuda, so {traced.path} is as it was.")
        return
    note(f"Recorded {traced.calls} calls in {traced.path}.")
    if not traced.calls:
        note("The program did not use libcuda, or it does not take LD_PRELOAD.")
    for warning in traced.warnings:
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


def _trace_processes(pids: list[int], args: Namespace) -> None:
    from ckptscope.tracer import recording, tracing

    with Deferred() as interrupt:
        with recording.of_processes(pids, args.output, args.stacks) as recorded:
            note(f"Recording process {', '.join(map(str, pids))}. Press Ctrl-C to stop.")
            with _following(
                recorded, args.live, lambda: interrupt.pending is not None
            ) as meanwhile:
                while not interrupt.pending and any(map(service.find_service_thread, pids)):
                    time.sleep(0.1)
                    meanwhile()
        interrupt.pending = None  # here it is the normal way to end
    _report(tracing.outcome(recorded, args.output))


def _trace_program(command: list[str], args: Namespace) -> int:
    preload.check_program(command)
    mask = child.hold_signals()
    from ckptscope.tracer import recording, tracing

    with recording.for_launch(args.output, command) as recorded:
        environment = tracing.program_environment(recorded, args.fast, args.direct, args.stacks)
        with _following(recorded, args.live, child.told_to_stop) as meanwhile:
            status = child.run(command, environment, mask, meanwhile)
        tracing.note_end(recorded, status)
    _report(tracing.outcome(recorded, args.output, status))
    return status if status >= 0 else child.die_by(-status)


def run(args: Namespace) -> int:
    command = _arguments.program(args, required=args.pid is None)
    if args.pid is None:
        if args.tree:
            raise UsageError("--tree goes with --pid: a program's children are always recorded")
        return _trace_program(command, args)
    if command or args.fast or args.direct:
        raise UsageError("--pid records a process as it is: give no program, --fast or --direct")
    _trace_processes(attach.cuda_processes(args.pid, args.tree), args)
    return 0
