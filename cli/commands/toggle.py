"""Lock and checkpoint a running process, or restore and unlock a checkpointed one.

If the checkpoint fails, the process is unlocked again.

Example: ckptscope toggle --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _arguments, _operating


def configure(parser: ArgumentParser) -> None:
    _operating.add_stepped_target(parser)
    _operating.add_wait(parser)
    _arguments.add_force(parser)


def run(args: Namespace) -> None:
    with _operating.reported(args, "toggle") as process:
        process.toggle(force=args.force, wait=args.wait)
