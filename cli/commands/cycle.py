"""Drive and record a checkpoint cycle, and say where the time went.

With neither --pid nor a program it runs a built-in workload, and checks all of its data after
each restore. Ctrl-C brings the target back to running before ckptscope exits.

--compare includes the direct path for the built-in workload, for a process that was started with
it, and for a program if you also pass --direct.

Example: ckptscope cycle --size 8GiB --compare --report report.html
Example: ckptscope cycle --fast --ready-line 'model loaded' -- python serve.py
"""

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ckptscope.analysis.cycles import Comparison
from ckptscope.analysis.report.data import as_json
from ckptscope.checkpoint.shim.attach import cuda_processes
from ckptscope.cli import _arguments, _workload
from ckptscope.cli._output import note, print_json
from ckptscope.cli._summary import print_summary, write_report
from ckptscope.errors import UsageError
from ckptscope.experiments.measure import cycle
from ckptscope.experiments.measure.plan import DIRECT_MODES, STAGING_MODES, CyclePlan
from ckptscope.experiments.measure.program import Readiness
from ckptscope.files import PAGE, check_output, is_stream
from ckptscope.interrupts import treat_all_as_ctrl_c
from ckptscope.text import GIB
from ckptscope.tracer.capture.reader import CaptureFile


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _arguments.add_pid(parser, required=False)
    _arguments.add_tree(parser)
    add("--size", type=_arguments.size, help="of the built-in workload's data (default: 1GiB)")
    how = parser.add_mutually_exclusive_group().add_argument
    how("--fast", action="store_true", help="accelerate the cycle")
    how("--compare", action="store_true", help="stock, fast, kept, and the direct modes, in turn")
    add("--direct", action="store_true", help="take the direct path; a program is started with it")
    _workload.configure(parser)
    add(
        "--repeat",
        type=_arguments.whole_number(1),
        metavar="N",
        help="runs of each mode (default: 3 with --compare, else 1)",
    )
    add(
        "--timeout",
        type=_arguments.whole_number(0),
        default=CyclePlan.lock_timeout_ms,
        metavar="MS",
        help="for the lock (default: %(default)s)",
    )
    add("-o", "--output", type=Path, metavar="CAPTURE", help="keep the capture")
    add("--report", type=Path, metavar="FILE.html", help="write the HTML report too")
    _arguments.add_json(parser)
    add = parser.add_argument_group(
        "for a program", "By default it is ready 2 s after it starts CUDA."
    ).add_argument
    add("--ready-line", metavar="TEXT", help="it is ready once it has printed this")
    add("--ready-after", type=_arguments.seconds, metavar="SECONDS", help="or after this long")
    add(
        "--ready-timeout",
        type=_arguments.seconds,
        metavar="SECONDS",
        help=f"give up waiting (default: {Readiness.timeout_s:g})",
    )
    add(
        "--then",
        choices=("stop", "wait", "leave"),
        help="afterwards, stop it (the default), wait for it to exit, or leave it running",
    )
    _arguments.add_program(parser)


def _check(args: Namespace, command: list[str]) -> None:
    if sum(map(bool, (args.pid, command, args.size))) > 1:
        raise UsageError("give only one of --pid, a program, and --size for the built-in workload")
    if (args.pid or command) and (args.zeros or args.unchanged):
        raise UsageError("--zeros and --unchanged are for the built-in workload")
    if args.tree and not args.pid:
        raise UsageError("--tree needs --pid; a program's children are always included")
    for_program = (args.ready_line, args.ready_after, args.ready_timeout, args.then)
    if not command and any(option is not None for option in for_program):
        raise UsageError("--then and the --ready options need a program after `--`")
    if args.report:
        check_output(args.report, kind=PAGE)
        if args.output and args.output.resolve() == args.report.resolve():
            raise UsageError("the capture and the report need different names")
    if args.output and (args.output.is_dir() or is_stream(args.output)):
        raise UsageError(f"{args.output} is not a regular file; name one for the capture")


def _modes(args: Namespace, command: list[str]) -> tuple[str, ...]:
    if not args.compare:
        return ("direct",) if args.direct else ("fast",) if args.fast else ("stock",)
    # The direct path changes what an allocation is, so a program gets it only on request.
    return STAGING_MODES if command and not args.direct else STAGING_MODES + DIRECT_MODES


def _drive(args: Namespace, command: list[str], output: Path) -> None:
    plan = CyclePlan(_modes(args, command), args.repeat or (3 if args.compare else 1), args.timeout)
    if args.pid:
        cycle.of_processes(cuda_processes(args.pid, args.tree), plan, output, note)
    elif command:
        timeout_s = Readiness.timeout_s if args.ready_timeout is None else args.ready_timeout
        ready = Readiness(args.ready_line, args.ready_after, timeout_s)
        cycle.of_program(command, ready, args.then or "stop", plan, output, note)
    else:
        cycle.of_workload(args.size or GIB, plan, output, note, _workload.data(args))


def run(args: Namespace) -> None:
    command = _arguments.program(args, required=False)
    _check(args, command)
    treat_all_as_ctrl_c()
    with tempfile.TemporaryDirectory(prefix="ckptscope-") as scratch:
        output = args.output or Path(scratch, "cycle.ckpt")
        _drive(args, command, output)
        found = Comparison(CaptureFile(output))
        if args.json:
            print_json(as_json(found))
        else:
            print_summary(found)
        if args.report:
            write_report([found], args.report)
