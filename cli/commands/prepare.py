"""Fault in a process's staging buffer ahead of its checkpoint, while it keeps running.

The buffer is sized from the process's GPU memory now. If that grows, the checkpoint faults in only
the difference. Until then the kernel may take the pages back if it runs short.

Example: ckptscope prepare --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.checkpoint.accelerator import attach, prepare
from ckptscope.cli import _arguments
from ckptscope.cli._output import note
from ckptscope.text import size


def configure(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser)
    _arguments.add_tree(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--size", type=_arguments.size, help="of the buffer, in each process")
    add("--release", action="store_true", help="give a prepared or kept buffer back")


def run(args: Namespace) -> None:
    for pid in attach.cuda_processes(args.pid, args.tree):
        if args.release:
            note(f"Process {pid} released {size(prepare.release(pid))}.")
        else:
            note(f"Process {pid} has {size(prepare.prepare(pid, args.size))} ready.")
