"""Take a whole job off the GPU: lock all its processes, then checkpoint all.

If a step fails, the deadline passes or you interrupt, every process is put back as it was.
Running it again finishes a half-done job.

Example: ckptscope suspend --tree --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _job


def configure(parser: ArgumentParser) -> None:
    _job.configure(parser, "all to lock")


def run(args: Namespace) -> None:
    with _job.reported(args, "suspend") as job:
        job.suspend(args.timeout, force=args.force)
