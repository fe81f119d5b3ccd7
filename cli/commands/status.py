"""Say whether a process's last checkpoint or restore was accelerated, and if not, why.

Example: ckptscope status --pid 4121
"""

from argparse import ArgumentParser, Namespace
from typing import Any

from ckptscope import text
from ckptscope.checkpoint.accelerator.attach import find_shim
from ckptscope.checkpoint.driver import control
from ckptscope.checkpoint.process import Process
from ckptscope.cli import _arguments
from ckptscope.cli._output import print_json


def configure(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser)
    _arguments.add_json(parser)


def _why_not(pid: int, shim: control.ShimStatus | None) -> str | None:
    if shim is None and control.is_loaded(pid):
        return "the shim is loaded but has not hooked libcuda; it must come first in LD_PRELOAD"
    if shim is None:
        return "the shim is not loaded; use `ckptscope run` or `ckptscope boost`"
    if shim.invalid_setting:
        return f"{shim.invalid_setting} has an invalid value"
    last = shim.outcomes.get(shim.last_phase or "")
    return last.why_not if last else "there has been no checkpoint yet"


def _facts(process: Process) -> dict[str, Any]:
    shim = find_shim(process.pid)
    outcomes = shim.outcomes if shim else {}
    last = outcomes.get(shim.last_phase or "") if shim else None
    return {
        "pid": process.pid,
        "state": process.state(),
        "shim": shim is not None,
        "enabled": bool(shim and shim.fast),
        "last_phase": shim and shim.last_phase,
        "accelerated_bytes": last.accelerated_bytes if last else 0,
        "why_not": _why_not(process.pid, shim),
        "kept_bytes": shim.kept_bytes if shim else 0,
        "huge_pages_disabled": shim and shim.huge_pages_disabled,
        "phases": {name: outcome._asdict() for name, outcome in outcomes.items()},
    }


def _lines(facts: dict[str, Any]) -> list[str]:
    lines = [f"Process {facts['pid']} is {facts['state']}."]
    for name, phase in facts["phases"].items():
        if phase["why_not"]:
            lines.append(f"Its last {name} was not accelerated: {phase['why_not']}.")
        else:
            lines.append(
                f"Its last {name} was accelerated: {text.size(phase['accelerated_bytes'])} of "
                f"{text.size(phase['copied_bytes'])}, {phase['threads']} threads, "
                f"{phase['copy_routine']}{', kept buffer' if phase['reused_buffer'] else ''}."
            )
        if phase["spilled_bytes"]:
            lines.append(f"{text.size(phase['spilled_bytes'])} of it went to a spill file.")
        if phase["why_not_spilled"]:
            lines.append(f"It was not spilled: {phase['why_not_spilled']}.")
    if facts["why_not"] not in (None, *(phase["why_not"] for phase in facts["phases"].values())):
        lines.append(f"Nothing was accelerated: {facts['why_not']}.")
    if facts["kept_bytes"]:
        lines.append(f"It keeps a buffer of {text.size(facts['kept_bytes'])}.")
    if facts["huge_pages_disabled"]:
        lines.append("It inherited PR_SET_THP_DISABLE, so its buffer is slower to map.")
    return lines


def run(args: Namespace) -> None:
    facts = _facts(Process(args.pid))
    if args.json:
        print_json(facts)
    else:
        print("\n".join(map(text.printable, _lines(facts))))
