"""Measure how fast the link copies, to and from pinned and pageable memory.

No checkpoint or restore can move data faster than the pinned rate.

Example: ckptscope ceiling --size 1GiB
"""

from argparse import ArgumentParser, Namespace

from ckptscope.cli import _arguments
from ckptscope.cli._output import print_json, print_table
from ckptscope.experiments.measure.workload import CEILING_BYTES, measure_ceilings
from ckptscope.text import rate


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--size", type=_arguments.size, default=CEILING_BYTES, help="of each copy (default: 256MiB)"
    )
    _arguments.add_json(parser)


def run(args: Namespace) -> None:
    found = measure_ceilings(args.size)
    if args.json:
        print_json({f"{name}_bytes_per_s": value for name, value in found.items()})
        return
    print_table(
        ["memory", "out of the GPU", "into the GPU"],
        [
            ["pinned", rate(found["pinned_out"]), rate(found["pinned_in"])],
            ["pageable", rate(found["pageable_out"]), rate(found["pageable_in"])],
        ],
    )
