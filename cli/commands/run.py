"""Become a program, with the accelerator in it.

Whoever checkpoints the program or its children later gets the fast path: ckptscope, NVIDIA's
utility, the C API or CRIU.

Example: ckptscope run --keep -- python serve.py
"""

import os
import signal
from argparse import ArgumentParser, Namespace

from ckptscope.checkpoint.accelerator import preload
from ckptscope.checkpoint.host import child
from ckptscope.cli import _accelerator, _arguments


def configure(parser: ArgumentParser) -> None:
    _accelerator.configure(parser)
    _arguments.add_program(parser)


def run(args: Namespace) -> None:
    command = _arguments.program(args)
    preload.check_program(command)
    settings = _accelerator.options(args).settings()
    # An option that was not given leaves its variable as the caller set it.
    del settings["CKPTSCOPE_FAST"]  # it has no option, and is on by default
    environment = preload.environment({k: v for k, v in settings.items() if v not in ("", "0")})
    for number in child.PYTHON_IGNORES:
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)
