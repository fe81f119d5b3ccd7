"""Get ready for a process's checkpoint, while it keeps running.

Its staging buffer is faulted in, sized from its GPU memory now. If that grows, the checkpoint
faults in only the difference. Until then the kernel may take the pages back if it runs short.

Under `run --direct`, its GPU memory is also copied ahead, so that the checkpoint moves only what
has changed since.

Example: ckptscope prepare --pid 4121
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ckptscope.checkpoint.shim import attach, prepare
from ckptscope.cli import _arguments
from ckptscope.cli._output import note, print_json
from ckptscope.text import duration, size


def configure(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser)
    _arguments.add_tree(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--size", type=_arguments.size, help="of the staging buffer, in each process")
    add("--release", action="store_true", help="give back what was prepared or kept")
    _arguments.add_json(parser)


def _one(pid: int, args: Namespace) -> prepare.Prepared:
    if args.release:
        done = prepare.release_memory(pid)
        note(f"Process {pid} released {size(done.released_bytes)}.")
        return done
    done = prepare.prepare_checkpoint(pid, args.size)
    if done.copied_bytes:
        note(
            f"Process {pid} copied {size(done.copied_bytes)} ahead in "
            f"{duration(done.seconds * 1e9)}; {size(done.moved_bytes)} crossed the link."
        )
    if done.buffer_bytes or not done.copied_bytes:
        note(f"Process {pid} has {size(done.buffer_bytes)} ready.")
    return done


def run(args: Namespace) -> None:
    done = [_one(pid, args) for pid in attach.cuda_processes(args.pid, args.tree)]
    if args.json:
        print_json(list(map(asdict, done)))
