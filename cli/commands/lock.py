"""Block a process's new CUDA calls and wait for its running kernels.

If the timeout passes first, the process keeps running.

Example: ckptscope lock --pid 4121 --timeout 5000
"""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _arguments, _operating


def configure(parser: ArgumentParser) -> None:
    _operating.add_stepped_target(parser)
    parser.add_argument(
        "-t",
        "--timeout",
        type=_arguments.whole_number(0),
        metavar="MS",
        help="give up after this long",
    )


def run(args: Namespace) -> None:
    with _operating.reported(args, "lock") as process:
        process.lock(args.timeout)
