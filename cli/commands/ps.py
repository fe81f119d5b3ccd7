"""List this machine's CUDA processes, suspended ones too.

It never waits behind a step. `on GPU` is what a process holds now, and `to resume` what it would
take besides. A process that cannot be asked, such as another user's, is `unknown`.

Example: ckptscope ps
"""

from argparse import ArgumentParser, Namespace

from ckptscope import text
from ckptscope.checkpoint import listing
from ckptscope.checkpoint.host import nvml
from ckptscope.cli import _arguments
from ckptscope.cli._output import note, print_json, print_table


def configure(parser: ArgumentParser) -> None:
    _arguments.add_json(parser)


def _size(count: int | None) -> str:
    return "?" if count is None else text.size(count) if count else "-"


def run(args: Namespace) -> None:
    with nvml.kept_open():
        found, numbers = listing.processes(), {gpu.uuid: str(gpu.number) for gpu in nvml.gpus()}
    if args.json:
        return print_json([each._asdict() for each in found])
    rows = (
        (
            *(str(each.pid), each.name, each.state, each.shim or "-"),
            ",".join(numbers.get(uuid, uuid) for uuid in each.gpus) or "?",
            *map(_size, (each.gpu_bytes, each.needed_bytes, each.host_bytes)),
        )
        for each in found
    )
    print_table(("pid", "name", "state", "shim", "GPU", "on GPU", "to resume", "in RAM"), rows, 5)
    for each in found:
        if each.error:
            note(each.error)
