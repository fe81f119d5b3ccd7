"""What `suspend` and `resume` share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from ckptscope.checkpoint.job import DEFAULT_TIMEOUT_MS, Job, NamedJob
from ckptscope.cli import _arguments, _operating
from ckptscope.cli._output import print_json, print_table
from ckptscope.interrupts import treat_all_as_ctrl_c


def configure(parser: ArgumentParser, waits_for: str) -> None:
    parser.add_argument(
        "-p",
        "--pid",
        type=_arguments.whole_number(1),
        action="append",
        required=True,
        help="a process of the job; may be repeated",
    )
    parser.add_argument(
        "--tree", action="store_true", help="take every CUDA process at or below those pids"
    )
    parser.add_argument(
        "--sequential", action="store_true", help="copy one process's memory at a time"
    )
    parser.add_argument(
        "-t",
        "--timeout",
        type=_arguments.whole_number(0),
        default=DEFAULT_TIMEOUT_MS,
        metavar="MS",
        help=f"how long to wait for {waits_for} (default: %(default)s; 0 is for ever)",
    )
    _operating.add_backend(parser)
    _arguments.add_force(parser)
    _arguments.add_json(parser)


@contextmanager
def reported(args: Namespace, step: str) -> Iterator[Job]:
    """The job. Where each member stands is printed however the block ends."""
    treat_all_as_ctrl_c()
    job = None
    try:
        with _operating.progress_bar(step) as progress:
            job = NamedJob(
                args.pid,
                tree=args.tree,
                sequential=args.sequential,
                backend=args.backend,
                progress=progress,
            )
            yield job
    finally:
        if job and (result := job.result) and result.members:
            if args.json:
                print_json(_operating.rows(result))
            else:
                print_table(("pid", "state"), ((str(m.pid), m.state) for m in result.members), 2)
            _operating.note_durations(result)
