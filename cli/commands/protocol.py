"""Learn the pipe protocol of a new driver, and compare it with the known one.

`capture` and `check` work on a throwaway workload of their own, and touch no other process.
`inspect` only reads a file, and needs no GPU.

Example: ckptscope protocol check
"""

import tempfile
import textwrap
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from ckptscope import text
from ckptscope.cli._actions import add_actions
from ckptscope.cli._output import note, print_json, print_table
from ckptscope.errors import UsageError
from ckptscope.experiments.protocol import capture, findings, forgetting, inspection
from ckptscope.experiments.protocol.findings import SECTIONS, Difference, Findings
from ckptscope.interrupts import treat_all_as_ctrl_c
from ckptscope.tracer import host
from ckptscope.tracer.capture.reader import CaptureFile

_TITLES = {
    "protocol": "Pipe protocol",
    "calls": "Calls per phase",
    "structs": "Struct sizes",
    "staging": "Staging buffer",
    "copies": "Copy pattern",
}
_NEEDS = {
    "imports": "Imports",
    "checkpoint_api": "Checkpoint API",
    "stubs": "Entry stubs",
    "driver_api": "Driver API",
}


def configure(parser: ArgumentParser) -> None:
    *on_a_gpu, inspect = add_actions(parser, _capture, _check, _inspect)
    inspect.add_argument("libcuda", type=Path, metavar="LIBCUDA", help="a libcuda.so file")
    for action in on_a_gpu:
        add = action.add_argument
        add("--utility", metavar="PATH", help="listen to NVIDIA's cuda-checkpoint, not its C API")
        add("--baseline", type=Path, metavar="FILE", help="compare with a `capture --json` instead")
        add("-o", "--output", type=Path, metavar="CAPTURE", help="keep the capture")


def run(args: Namespace) -> int | None:
    status: int | None = args.action(args)
    return status


def _learn(args: Namespace) -> tuple[Findings, Findings, list[str]]:
    """Return the baseline, what was found, and the settings that a restore leaves out."""
    if args.output and args.output.exists() and not args.output.is_file():
        raise UsageError(f"{args.output} is not a regular file; name one for the capture")
    treat_all_as_ctrl_c()
    baseline = findings.load(args.baseline or findings.BASELINE)
    with tempfile.TemporaryDirectory(prefix="ckptscope-") as scratch:
        output = args.output or Path(scratch, "protocol.ckpt")
        found = capture.capture(output, args.utility, note)
        return baseline, found, forgetting.settings_left_out(CaptureFile(output))


def _shown(value: object) -> str:
    return "not seen" if value is None else str(value)


def _print_machines(baseline: Findings, found: Findings) -> None:
    for label, each in (("Here", found), ("Baseline", baseline)):
        versions = host.versions(each["driver"], each.get("libcuda"))
        print(text.printable(f"{label}: {versions} on {_shown(each['gpu'])}"))


def _print_changes(section: str, found: Findings, changes: list[Difference]) -> None:
    mine = [(c.name, _shown(c.baseline), _shown(c.found)) for c in changes if c.section == section]
    compared = len({*found["facts"][section], *(name for name, _, _ in mine)})
    print(f"\n{_TITLES[section]}: {compared} compared, {len(mine) or 'none'} changed.")
    if mine:
        print_table(("", "baseline", "here"), mine)


def _capture(args: Namespace) -> None:
    """Drive every verb through NVIDIA's client, and show which bytes carry what.

    Offsets are in bytes, and words are little-endian u32. The C API has no toggle, so without
    --utility its opcode is found by trying the unused ones.

    Example: ckptscope protocol capture -o protocol.ckpt
    """
    baseline, found, _ = _learn(args)
    if args.json:
        print_json(found)
        return
    changes = findings.differences(baseline, found)
    was = {c.name: f"was {_shown(c.baseline)}" for c in changes if c.section == "protocol"}
    facts = found["facts"]["protocol"].items()
    _print_machines(baseline, found)
    print()
    print_table(("", "here", "change"), [(k, _shown(v), was.get(k, "")) for k, v in facts], 3)
    _print_changes("structs", found, changes)


def _conclusion(verdict: capture.Verdict) -> list[str]:
    said = ["The protocol is not the one that ckptscope speaks, so no fast cycle was tried."]
    if cycle := verdict.fast_cycle:
        said = [
            f"Fast cycle: {'data verified' if cycle.verified else 'THE DATA WAS WRONG'}, "
            f"{text.size(cycle.accelerated_bytes)} of {text.size(cycle.copied_bytes)} accelerated."
        ]
        said += [f"The accelerator stood aside: {cycle.why_not}."] if cycle.why_not else []
        said += [] if cycle.verified else ["Do not use the accelerator with this driver."]
    way = "use the pipe" if verdict.use_pipe else "refuse the pipe, and use cuCheckpointProcess*"
    if verdict.remembered_in:
        return [*said, f"Verdict: {way}. Remembered in {verdict.remembered_in}."]
    return [*said, f"Verdict: {way}. This libcuda has no build id, so set CKPTSCOPE_BACKEND."]


def _forgotten(found: capture.Forgotten) -> list[str]:
    said = [
        f"Settings of a new context that a restore leaves out: {len(found.settings) or 'none'}."
    ]
    said += [f"  {name}" for name in found.settings]
    if not (found.before and found.after) or found.preemptible is None:
        return [*said, "Whether a restored context can be preempted is unknown."]
    before, after, kernel = (
        text.duration(round(seconds * 1e9))
        for seconds in (
            found.before.neighbour_s,
            found.after.neighbour_s,
            found.after.long_kernel_s,
        )
    )
    return [
        *said,
        f"A restored context {'can' if found.preemptible else 'CANNOT'} be preempted: beside a "
        f"kernel of {kernel}, a neighbour waited {after}, against {before} before the cycle.",
    ]


def _check(args: Namespace) -> int:
    """Report what differs from the baseline, and decide whether the pipe may be used.

    If the protocol matches, a fast cycle is run and its data checked. The verdict is remembered
    for this build of libcuda. It also says what a restore forgets. Exits with 1 if the pipe is
    refused.

    Example: ckptscope protocol check > report.txt
    """
    baseline, found, left_out = _learn(args)
    changes = findings.differences(baseline, found)
    verdict = capture.judge(found, note)
    forgotten = capture.forgotten(left_out, verdict, note)
    if args.json:
        described = {key: value for key, value in found.items() if key not in ("version", "facts")}
        rest = {"changes": [c._asdict() for c in changes], "forgotten": asdict(forgotten)}
        print_json(described | asdict(verdict) | rest)
    else:
        _print_machines(baseline, found)
        for section in SECTIONS:
            _print_changes(section, found, changes)
        print("", *_forgotten(forgotten), sep="\n")
        print("", *map(text.printable, _conclusion(verdict)), sep="\n")
    return 0 if verdict.use_pipe else 1


def _inspect(args: Namespace) -> None:
    """Say which of the things that ckptscope leans on a libcuda has, before it is installed.

    The file is read and never run. Exits with 1 only if it is not a whole libcuda.

    Example: ckptscope protocol inspect libcuda.so.590.48.01
    """
    found = inspection.inspect(args.libcuda)
    if args.json:
        print_json(asdict(found))
        return
    source = " (by the file's name)" if found.version_from == "name" else ""
    print(f"libcuda {found.libcuda or 'of unknown version'}{source}, for {found.machine}")
    print(f"Build id: {found.build_id or 'none'}")
    words = {True: "present", False: "MISSING", None: "unknown"}
    for key, need in found.needs.items():
        count = f"{list(need.items.values()).count(True)} of {len(need.items)}"
        print(f"\n{_NEEDS[key]}, for {need.feature}: {words[need.present]} ({count})")
        for state, word in words.items():
            if names := ", ".join(name for name, there in need.items.items() if there is state):
                print(
                    textwrap.fill(
                        names, 96, initial_indent=f"  {word}: ", subsequent_indent=" " * 4
                    )
                )
    print("\nUnknown, since a file cannot tell:", *found.unknown.values(), sep="\n  ")
    way = "the pipe" if found.known_branch else "the checkpoint API"
    print(f"\nckptscope will drive it through {way}. Once it is installed, run `protocol check`.")
    for warning in found.warnings:
        note(warning)
