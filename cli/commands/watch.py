"""Drive one cycle, and show what each phase changes as seen from outside.

It reads /proc and NVML, so it needs no shim. The process is running again afterwards.

Example: ckptscope watch --pid 4121
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from ckptscope import text
from ckptscope.cli import _arguments
from ckptscope.cli._output import note, print_json, print_table
from ckptscope.experiments.measure.plan import CyclePlan
from ckptscope.experiments.watch import Watched, watch
from ckptscope.interrupts import treat_all_as_ctrl_c

_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "NVIDIA mappings": ("nvidia_mappings", str),
    "  their size": ("nvidia_mapped_bytes", text.size),
    "NVIDIA descriptors": ("nvidia_descriptors", str),
    "eventfds": ("eventfds", str),
    "anonymous memory": ("anonymous_bytes", text.size),
    "threads": ("threads", lambda names: str(len(names))),
    "listed by NVML": ("in_nvml", {True: "yes", False: "no", None: "no NVML"}.__getitem__),
    "  its GPU memory": ("gpu_bytes", lambda used: "-" if used is None else text.size(used)),
}


def configure(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser)
    parser.add_argument(
        "--timeout",
        type=_arguments.whole_number(0),
        default=CyclePlan.lock_timeout_ms,
        metavar="MS",
        help="for the lock (default: %(default)s)",
    )
    _arguments.add_json(parser)


def _remarks(seen: Watched) -> list[str]:
    if found := seen.staging:
        how = "as the shim saw it" if found.exact else "the largest that is new, so an estimate"
        span = f"{found.address:#x}-{found.address + found.length:#x}"
        said = [f"The staging mapping was {span}, {text.size(found.length)}: {how}."]
    else:
        said = ["The checkpoint made no new anonymous mapping."]
    out = seen.after["checkpoint"]
    if left := [f"{fd} ({out.descriptors[fd]})" for fd in out.nvidia_descriptors]:
        said.append(f"NVIDIA descriptors left open, which stop CRIU: {', '.join(left)}.")
    if seen.after["running"].in_nvml is False:
        said.append("NVML did not list it while it ran. In a container NVML may use other pids.")
    return said


def run(args: Namespace) -> None:
    treat_all_as_ctrl_c()
    seen = watch(args.pid, args.timeout, note)
    if args.json:
        print_json(seen.as_json())
        return
    phases = seen.as_json()["phases"]
    header = ["", "before", *(f"after {each['phase']}" for each in phases[1:])]
    rows = ([label, *(show(each[key]) for each in phases)] for label, (key, show) in _ROWS.items())
    print_table(header, rows)
    print("", *map(text.printable, _remarks(seen)), sep="\n")
