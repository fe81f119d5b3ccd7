"""Print whether a process is running, locked or checkpointed.

Changes nothing.

Example: ckptscope state --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _arguments, _operating
from ckptscope.cli._output import print_json


def configure(parser: ArgumentParser) -> None:
    _operating.add_target(parser)
    _arguments.add_json(parser)


def run(args: Namespace) -> None:
    process = _operating.target(args)
    if args.json:
        print_json({"pid": process.pid, "state": process.state()})
    else:
        print(process.state())
