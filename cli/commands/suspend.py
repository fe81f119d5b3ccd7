"""Take a whole job off the GPU: lock all its processes, then checkpoint all.

If a step fails, the deadline passes or you interrupt, every process is put back as it was.
Running it again finishes a half-done job. If the command is killed, the job ends up running
or suspended, never locked.

Example: ckptscope suspend --tree --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _job


def configure(parser: ArgumentParser) -> None:
    _job.configure(parser, "other clients, and for all to lock")
    parser.add_argument(
        "--keep-context",
        action="store_true",
        help="park processes that were started with `run --direct`: only their memory leaves",
    )
    parser.add_argument(
        "--store", metavar="DIR", help="keep the images in this store on disk, not in RAM"
    )


def run(args: Namespace) -> None:
    with _job.reported(args, "suspend") as job:
        job.suspend(
            args.timeout, force=args.force, keep_context=args.keep_context, store=args.store
        )
