"""All that a protocol capture says about a driver, and how that differs from a baseline."""

import json
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

from ckptscope.errors import Error
from ckptscope.experiments.protocol import behaviour
from ckptscope.experiments.protocol.inference import Facts, infer
from ckptscope.experiments.protocol.steps import heard, session_of
from ckptscope.tracer.capture.reader import CaptureFile

VERSION = 1
BASELINE = Path(__file__).with_name("baseline.json")
SECTIONS = ("protocol", "calls", "structs", "staging", "copies")
# Not every client can show these. Not seeing one is no evidence of a change.
_MAY_BE_UNSEEN = ("opcode.toggle", "pairs.order", "pairs.bytes", "pairs.room")


class Findings(TypedDict):
    version: int
    driver: str | None
    libcuda: NotRequired[str]
    gpu: str | None
    build_id: str | None
    client: str
    facts: dict[str, Facts]  # by section


class Difference(NamedTuple):
    section: str
    name: str
    baseline: int | str | None
    found: int | str | None


def findings(capture: CaptureFile) -> Findings:
    session, namer = session_of(capture), behaviour.namer_for(capture)
    phases = behaviour.phase_rows(capture.rows(), session)
    sections = (
        infer(session, heard(capture, session)),
        behaviour.calls(phases, namer),
        behaviour.struct_sizes(capture, namer),
        behaviour.staging(phases),
        behaviour.copy_pattern(phases),
    )
    found: Findings = {
        "version": VERSION,
        "driver": capture.meta.get("driver"),
        "gpu": capture.meta.get("gpu"),
        "build_id": session["build_id"],
        "client": session["client"],
        "facts": dict(zip(SECTIONS, sections, strict=True)),
    }
    if "libcuda" in capture.meta:
        found["libcuda"] = capture.meta["libcuda"]
    return found


def load(path: Path = BASELINE) -> Findings:
    try:
        found: Findings = json.loads(path.read_bytes())
        if found["version"] != VERSION:
            raise Error(f"{path} has baseline format {found['version']}. Upgrade ckptscope.")
        values = [value for section in SECTIONS for value in found["facts"][section].values()]
        machine = found["driver"], found["gpu"], found.get("libcuda")
        if all(isinstance(v, int | str | None) for v in (*values, *machine)):
            return found
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise Error(f"{path} is not a baseline. `ckptscope protocol capture --json` prints one.")


def differences(baseline: Findings, found: Findings) -> list[Difference]:
    changed = []
    for section in SECTIONS:
        old, new = baseline["facts"][section], found["facts"][section]
        absent = 0 if section == "calls" else None
        for name in old | new:
            pair = old.get(name, absent), new.get(name, absent)
            one_sided = None in pair and (section == "structs" or name in _MAY_BE_UNSEEN)
            if pair[0] != pair[1] and not one_sided:
                changed.append(Difference(section, name, *pair))
    return changed


def speaks_our_protocol(found: Findings) -> bool:
    """Always against the baseline that ships, since that is what the pipe client speaks."""
    return not any(change.section == "protocol" for change in differences(load(), found))
