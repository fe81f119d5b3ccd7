"""Give a running process the accelerator, with no restart.

Frida loads the shim and leaves; that needs the `attach` extra and the right to ptrace the process.
On a process that has the shim already, this only replaces its options.

Example: ckptscope boost --pid 4121 --tree --keep
"""

from argparse import SUPPRESS, ArgumentParser, Namespace

from ckptscope.checkpoint.shim import attach, boosting
from ckptscope.cli import _accelerator, _arguments
from ckptscope.cli._output import note


def configure(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser)
    _arguments.add_tree(parser)
    _accelerator.configure(parser)
    parser.add_argument("--direct", action="store_true", help=SUPPRESS)  # only to say why not


def run(args: Namespace) -> None:
    options = _accelerator.options(args, args.direct)
    for boosted in boosting.boost_each(attach.cuda_processes(args.pid, args.tree), options):
        note(f"Process {boosted.pid} has the accelerator.")
