"""Time cycles of the built-in workload across sizes and modes, and fit fixed cost and rate.

Modes:
  stock        the driver alone
  huge-pages   huge pages, with the driver's own single thread for faulting and copying
  article      a prepared buffer and a deferred unmap, with the driver's own copy
  fast         the accelerator, with nothing prepared
  prepared     the accelerator, with its buffer faulted in beforehand
  floor        the same with the copy left out: the most that the driver's DMA allows
  skip-zeros   the accelerator with --skip-zeros
  direct       the direct path, with nothing kept
  direct-kept  the direct path, with its copy kept from an untimed cycle before

Above 16 GiB the first three run only once, on the most cores.

Example: ckptscope sweep --sizes 1GiB,4GiB --modes stock,fast,prepared --plot sweep.png
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ckptscope.analysis.report import summary
from ckptscope.cli import _arguments, _workload
from ckptscope.cli._output import note, print_json, print_table
from ckptscope.experiments.measure import sweep
from ckptscope.files import PLOT, check_output
from ckptscope.interrupts import treat_all_as_ctrl_c

T = TypeVar("T")


def _several(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def _mode(name: str) -> str:
    if name not in sweep.RECIPES:
        raise ArgumentTypeError(f"{name!r} is not one of {', '.join(sweep.RECIPES)}")
    return name


def _cores(count: str) -> int:
    return sweep.all_cores() if count == "all" else _arguments.whole_number(1)(count)


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--sizes",
        type=_several(_arguments.size),
        default="64MiB,1GiB,4GiB",
        help="(default: %(default)s)",
    )
    add(
        "--modes",
        type=_several(_mode),
        default="stock,huge-pages,article,fast,prepared,floor",
        help="(default: the first six)",
    )
    add("--cores", type=_several(_cores), default="all", help="such as 2,4,all (default: all)")
    add("--repeat", type=_arguments.whole_number(1), default=3, metavar="N", help="(default: 3)")
    _workload.configure(parser)
    add("--plot", type=Path, metavar="FILE", help="draw it, as .png, .svg or .pdf")
    _arguments.add_json(parser)


def run(args: Namespace) -> None:
    data = _workload.data(args)
    if args.plot:
        from ckptscope import plots
        from ckptscope.analysis.report import scaling_plots

        plots.check_name(args.plot)
        check_output(args.plot, kind=PLOT)
    treat_all_as_ctrl_c()
    grid = sweep.Grid(args.sizes, args.modes, args.cores, args.repeat)
    found = sweep.run(list(grid.runs()), note, data)
    if args.json:
        print_json(found.as_json())
    else:
        print(summary.machine(found.meta))
        for table in (found.medians_table(), found.fits_table()):
            if table.rows:
                print()
                print_table(*table)
        print(f"\n{summary.link(found.meta)}")
    if args.plot:
        plots.save(scaling_plots.across_sizes(found), args.plot)
