"""Let a locked process use CUDA again.

A checkpointed process must be restored first. A parked one gets its memory back, if that fits.

Example: ckptscope unlock --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _operating


def configure(parser: ArgumentParser) -> None:
    _operating.add_stepped_target(parser)


def run(args: Namespace) -> None:
    with _operating.reported(args, "unlock") as process:
        process.unlock()
