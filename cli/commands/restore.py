"""Move a checkpointed process's state back onto the GPU.

The process is left locked. A restore that runs out of GPU memory ruins the process, so one that
would not fit is refused before the driver is asked.

Example: ckptscope restore --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _arguments, _operating


def configure(parser: ArgumentParser) -> None:
    _operating.add_stepped_target(parser)
    _operating.add_device_map(parser)
    _operating.add_wait(parser)
    _arguments.add_force(parser)


def run(args: Namespace) -> None:
    with _operating.reported(args, "restore") as process:
        process.restore(args.device_map, force=args.force, wait=args.wait)
