"""Move a locked process's GPU state into its host memory.

Afterwards the process holds nothing on the GPU. A checkpoint that would not fit in host memory
is refused.

Example: ckptscope checkpoint --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _arguments, _operating


def configure(parser: ArgumentParser) -> None:
    _operating.add_stepped_target(parser)
    _arguments.add_force(parser)


def run(args: Namespace) -> None:
    with _operating.reported(args, "checkpoint") as process:
        process.checkpoint(force=args.force)
