"""Bring a whole job back onto the GPU: restore all its processes, then unlock all.

Nothing is restored unless all of them fit. If one cannot be restored, all stay suspended.
Running it again finishes a half-done job. If some have died or are ruined, the others run,
and the exit status is 1.

Example: ckptscope resume --tree --pid 4121 --wait 60
"""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _job, _operating


def configure(parser: ArgumentParser) -> None:
    _job.configure(parser, "other clients, and for all to answer")
    _operating.add_device_map(parser)
    _operating.add_wait(parser)


def run(args: Namespace) -> None:
    with _job.reported(args, "resume") as job:
        job.resume(args.device_map, timeout_ms=args.timeout, force=args.force, wait=args.wait)
