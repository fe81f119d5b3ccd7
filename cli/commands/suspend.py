"""Take a whole job off the GPU: lock all its processes, then checkpoint all.

If a step fails, the deadline passes or you interrupt, every process is put back as it was.
Running it again finishes a half-done job. If the command is killed, the job ends up running
or suspended, never locked.

Example: ckptscope suspend --tree --pid 4121
"""

import sys
from argparse import ArgumentParser, Namespace

from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.transition.arguments import to_free
from ckptscope.cli import _job


def configure(parser: ArgumentParser) -> None:
    _job.configure(parser, "other clients, and for all to lock")
    parser.add_argument(
        "--keep-context",
        action="store_true",
        help="park processes that were started with `run --direct`: only their memory leaves",
    )
    parser.add_argument(
        "--free",
        metavar="SIZE",
        help="with --keep-context: give back only about this much, and more if run again with more",
    )
    parser.add_argument(
        "--drop-cache",
        action="store_true",
        help="have an engine that was started with `run --cache-plugin` give up its KV cache first",
    )
    parser.add_argument(
        "--store", metavar="DIR", help="keep the images in this store on disk, not in RAM"
    )


def run(args: Namespace) -> None:
    with _job.reported(args, "suspend") as job:
        if args.drop_cache:
            to_free(args.free, args.keep_context)  # a mistake in it must not cost the cache
            try:
                job.drop_cache()
            except Refused as refusal:
                print(refusal, file=sys.stderr)
        job.suspend(
            args.timeout,
            force=args.force,
            keep_context=args.keep_context,
            free=args.free,
            store=args.store,
        )
