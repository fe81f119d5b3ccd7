"""Become a program, with the accelerator in it.

Whoever checkpoints the program or its children later gets the fast path: ckptscope, NVIDIA's
utility, the C API or CRIU.

Example: ckptscope run --direct --keep -- python serve.py
"""

import os
import signal
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from ckptscope.checkpoint.host import child
from ckptscope.checkpoint.shim import launching, preload
from ckptscope.cli import _accelerator, _arguments


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--direct",
        action="store_true",
        help="move large allocations ourselves, without zeros and, with --keep, unchanged data",
    )
    parser.add_argument(
        "--cache-plugin",
        action="store_true",
        help="let vLLM or SGLang give up its KV cache for `suspend --drop-cache`",
    )
    _accelerator.configure(parser)
    _arguments.add_program(parser)


def run(args: Namespace) -> None:
    command = _arguments.program(args)
    preload.check_program(command)
    options = _accelerator.options(args, args.direct)
    environment = launching.environment(replace(options, cache_plugin=args.cache_plugin))
    for number in child.PYTHON_IGNORES:
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)
