"""Show the driver's own cycle beside ours, and write the report.

With a GPU it measures the built-in workload. Without one it shows a recording from a real GPU.

Example: ckptscope demo -o ckptscope-demo
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ckptscope.analysis.cycles import Comparison
from ckptscope.analysis.report.data import as_json
from ckptscope.cli import _arguments
from ckptscope.cli._output import note, print_json
from ckptscope.cli._summary import print_summary, write_report
from ckptscope.errors import Error
from ckptscope.experiments.measure import demo
from ckptscope.files import PAGE, check_output
from ckptscope.interrupts import treat_all_as_ctrl_c
from ckptscope.tracer.capture.reader import CaptureFile


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("ckptscope-demo"),
        metavar="DIR",
        help="for report.html and demo.ckpt (default: %(default)s)",
    )
    _arguments.add_json(parser)


def run(args: Namespace) -> None:
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"Cannot make the folder {args.output}: {error.strerror}. Choose another with -o."
        ) from None
    check_output(args.output / "report.html", kind=PAGE)
    treat_all_as_ctrl_c()
    live = demo.capture(args.output / "demo.ckpt", note)
    found = Comparison(CaptureFile(args.output / "demo.ckpt"))
    banner = (
        None
        if live
        else (
            f"No usable GPU was found, so this is a recording, made on a real {found.meta['gpu']}. "
            "Nothing was measured on this machine."
        )
    )
    if args.json:
        print_json(as_json(found) | {"recording": not live})
    else:
        print(f"{banner}\n\n" if banner else "", end="")
        print_summary(found)
    write_report([found], args.output / "report.html", banner)
