"""Give a running process the accelerator, with no restart.

Frida loads the shim and leaves; that needs the `attach` extra and the right to ptrace the process.
On a process that has the shim already, this only replaces its options.

Example: ckptscope boost --pid 4121 --tree --keep
"""

from argparse import ArgumentParser, Namespace

from ckptscope.checkpoint.accelerator import attach
from ckptscope.cli import _accelerator, _arguments
from ckptscope.cli._output import note


def configure(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser)
    _arguments.add_tree(parser)
    _accelerator.configure(parser)


def run(args: Namespace) -> None:
    options = _accelerator.options(args)
    pids = attach.cuda_processes(args.pid, args.tree)
    for pid, settings in [(pid, options.settings(pid)) for pid in pids]:
        attach.ensure_shim(pid)
        attach.shim_status(pid, settings)
        note(f"Process {pid} has the accelerator.")
