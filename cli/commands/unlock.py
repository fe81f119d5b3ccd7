"""Let a locked process use CUDA again.

A checkpointed process must be restored first.

Example: ckptscope unlock --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _operating


def configure(parser: ArgumentParser) -> None:
    _operating.add_target(parser)


def run(args: Namespace) -> None:
    _operating.target(args).unlock()
