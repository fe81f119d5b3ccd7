"""The commands that a capture holds, and how a second run of them compares."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptscope.analysis.breakdown import MOVING, Breakdown, breakdowns
from ckptscope.analysis.calls import Filter, calls
from ckptscope.analysis.cycles import DIRECTION
from ckptscope.decoders.ioctls import inner_fields
from ckptscope.decoders.names import Namer
from ckptscope.decoders.phases import PARK, PREPARE
from ckptscope.errors import Error
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.reader import CaptureFile

_NEXT = {
    "running": {"lock": "locked"},
    "locked": {"checkpoint": "checkpointed", "unlock": "running"},
    "checkpointed": {"restore": "locked"},
}


@dataclass
class Command:
    name: str
    recorded: Breakdown | None = None  # None: part of a toggle, or added to end up running
    timeout_ms: int = 0
    device_map: dict[str, str] = field(default_factory=dict)


@dataclass
class Script:
    commands: list[Command]
    remarks: list[str]


def _commands(phase: Breakdown, message: dict[str, Any]) -> list[Command]:
    pairs = {pair["old"]: pair["new"] for pair in message.get("device_map", [])}
    command = Command(phase.phase.name, phase, message.get("timeout_ms", 0), pairs)
    if message.get("message") != "toggle":
        return [command]
    out = command.name == "checkpoint"
    return [Command("lock"), command] if out else [command, Command("unlock")]


def script_of(capture: CaptureFile) -> Script:
    """What succeeded in the capture's first process, from running and back to running."""
    phases = breakdowns(capture)
    mine = [found for found in phases if found.phase.pid == phases[0].phase.pid]
    reads = calls(capture, Filter(names=["read"]))
    messages = {(c.record.pid, c.record.end_ns): inner_fields(c.args) for c in reads}
    commands: list[Command] = []
    state, skipped = "running", 0
    sent = [found for found in mine if found.phase.name not in (PARK, PREPARE)]
    for found in sent:
        steps = _commands(found, messages.get((found.phase.pid, found.phase.start_ns), {}))
        if found.phase.result != 0 or steps[0].name not in _NEXT[state]:
            skipped += 1
            continue
        for step in steps:
            commands.append(step)
            state = _NEXT[state][step.name]
    if not commands:
        raise Error(
            f"{capture.path} holds no lock to start from. `ckptscope cycle -o` records one."
        )
    remarks = {
        "The capture has several processes; this is the first one's part.": len(mine) < len(phases),
        "Parking and copying ahead are not replayed.": len(sent) < len(mine),
        f"Commands left out, as failed, unknown or before the first lock: {skipped}.": skipped,
        f"The recording ends {state}, so the replay goes on to running.": state != "running",
    }
    ending = {"running": [], "locked": ["unlock"], "checkpointed": ["restore", "unlock"]}[state]
    return Script([*commands, *map(Command, ending)], [s for s, so in remarks.items() if so])


def _side(found: Breakdown, capture: CaptureFile) -> dict[str, Any]:
    phase, moved = found.phase, found.link_bytes
    ceilings: dict[str, Any] = dict(capture.meta.get("ceilings", {}))
    pinned = ceilings.get(f"pinned_{DIRECTION.get(phase.name)}")
    rate = moved * 1e9 / max(phase.duration_ns, 1)
    return {
        "mode": found.mode if phase.name in MOVING else None,
        "duration_ns": phase.duration_ns,
        "ioctls": found.ioctl_count,
        "bytes": moved,
        "share_of_link": rate / pinned if pinned and moved else None,
    }


def compare(commands: Sequence[Command], old: CaptureFile, new: CaptureFile) -> dict[str, Any]:
    """Command by command, and the service thread's calls whose number changed."""
    again = [found for found in breakdowns(new) if found.phase.result == 0]
    if [found.phase.name for found in again] != [command.name for command in commands]:
        raise Error(
            "The replay ran, but its capture has other phases than were asked for. Something else "
            "drove the process meanwhile, or calls were dropped. Try again."
        )
    pairs = [(c.recorded, found) for c, found in zip(commands, again, strict=True) if c.recorded]
    table = tables.select(new.meta.get("driver"))  # one table, so that a number has one name
    counts: tuple[Counter[tuple[str, str]], ...] = (Counter(), Counter())
    for side, capture in enumerate((old, new)):
        namer = Namer(table, capture.paths)
        for found in (pair[side] for pair in pairs):
            counts[side].update((found.phase.name, n) for n in namer.names(found.rows) if n)
    return {
        "phases": [
            {"phase": now.phase.name, "recorded": _side(then, old), "replayed": _side(now, new)}
            for then, now in pairs
        ],
        "calls": [
            {
                "phase": key[0],
                "name": key[1],
                "recorded": counts[0][key],
                "replayed": counts[1][key],
            }
            for key in sorted(counts[0] | counts[1])
            if counts[0][key] != counts[1][key]
        ],
    }
