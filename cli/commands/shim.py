"""Print the path of the shim library, or copy it for a container.

The library needs nothing but glibc. Name it first in LD_PRELOAD to get what `ckptscope run` gives.

Example: ckptscope shim --copy /opt/ckptscope
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ckptscope.checkpoint.shim import preload
from ckptscope.cli import _arguments
from ckptscope.cli._output import print_json


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--copy", type=Path, metavar="DIR", help="copy it here and print that path")
    _arguments.add_json(parser)


def run(args: Namespace) -> None:
    path = preload.copy_library(args.copy) if args.copy else preload.library()
    if args.json:
        print_json({"path": str(path)})
    else:
        print(path)
