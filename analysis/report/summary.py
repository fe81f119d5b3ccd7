"""A comparison as sentences, tables and JSON, the same for the terminal and the page."""

from typing import Any, NamedTuple

from ckptscope import text
from ckptscope.analysis.breakdown import MOVING, PARTS
from ckptscope.analysis.cycles import Comparison, Cycle, Mode
from ckptscope.tracer import host
from ckptscope.tracer.capture.meta import Meta

PART_NAMES = dict(
    zip(PARTS, ("map", "copy", "waiting for DMA", "unmap", "ioctls", "the rest"), strict=True)
)
MODE_NAMES = {"stock": "stock", "fast": "fast", "kept": "fast, kept buffer"}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1


def machine(meta: Meta) -> str:
    facts = [meta.get("gpu", "unknown GPU"), host.versions(meta.get("driver"), meta.get("libcuda"))]
    if "link" in meta:
        facts.append(meta["link"])
    if "cores" in meta:
        facts.append(f"{meta['cores']} cores")
    return ", ".join(facts)


def subject(meta: Meta) -> str:
    return " ".join(meta.get("command", [])) or meta.get("about", "unknown program")


def link(meta: Meta) -> str:
    if not (rates := meta.get("ceilings")):
        return "The link was not measured; `ckptscope cycle` does that."
    return (
        f"The link: pinned {text.rate(rates['pinned_out'])} out and "
        f"{text.rate(rates['pinned_in'])} in; pageable {text.rate(rates['pageable_out'])} out and "
        f"{text.rate(rates['pageable_in'])} in."
    )


def headline(found: Comparison) -> str:
    if not found.modes:
        return "This capture holds no complete checkpoint and restore."
    first, *others = found.modes.values()
    moved = text.size(first.typical.moved_bytes("checkpoint"))
    sentence = (
        f"Checkpoint + restore of {moved} took {text.duration(first.median_ns)} {_how(first)}"
    )
    for mode in others:
        sentence += f"; {text.duration(mode.median_ns)} {_how(mode)}"
        if speedup := found.speedup(mode):
            sentence += f" ({speedup:.1f} times as fast)"
    return sentence + "."


def _how(mode: Mode) -> str:
    return {"stock": "stock", "fast": "accelerated", "kept": "with a kept buffer"}[mode.name]


def _rate(found: Comparison, mode: Mode, phase: str) -> str:
    share = found.share_of_link(mode, phase)
    return text.rate(mode.rate(phase)) + ("" if share is None else f" ({share:.0%})")


def modes_table(found: Comparison) -> Table:
    rows = []
    for mode in found.modes.values():
        totals = sorted(cycle.moving_ns / 1e9 for cycle in mode.cycles)
        speedup = found.speedup(mode)
        rows.append(
            [
                MODE_NAMES[mode.name],
                str(len(totals)),
                *(text.duration(mode.phase_ns(phase)) for phase in MOVING),
                text.duration(mode.median_ns),
                f"{totals[0]:.2f}-{totals[-1]:.2f} s",
                f"{speedup:.1f}x" if speedup else "",
                *(_rate(found, mode, phase) for phase in MOVING),
                {True: "verified", False: "WRONG", None: "not checked"}[mode.verified],
            ]
        )
    share = " (of link)" if "ceilings" in found.meta else ""
    header = ["mode", "runs", *MOVING, "both", "range", "speed-up", f"out{share}", f"in{share}"]
    return Table([*header, "data"], rows)


def shown_cycles(found: Comparison) -> list[Cycle]:
    """Each mode's median cycle, or what there is of a cycle that did not complete."""
    return [mode.typical for mode in found.modes.values()] or found.cycles[-3:]


def phases_table(found: Comparison) -> Table:
    rows = [
        [
            MODE_NAMES[cycle.mode],
            name,
            text.duration(phase.phase.duration_ns),
            *(text.duration(ns) if ns else "-" for ns in phase.parts_ns.values()),
            str(phase.ioctl_count),
        ]
        for cycle in shown_cycles(found)
        for name, phase in cycle.phases.items()
    ]
    return Table(["mode", "phase", "total", *PART_NAMES.values(), "ioctl count"], rows, 2)


def remarks(found: Comparison) -> list[str]:
    said = [link(found.meta)]
    if after := [
        f"{text.duration(mode.background_ns)} ({MODE_NAMES[mode.name]})"
        for mode in found.modes.values()
        if mode.background_ns
    ]:
        said.append(f"Background work after each restore, in no phase: {', '.join(after)}.")
        if {"fast", "kept"} <= found.modes.keys():
            said.append(
                "Here the fast cycle clears its buffer for the next to reuse. "
                "Without --keep it would only unmap it."
            )
    if found.modes and not any(p.copied_bytes for c in found.cycles for p in c.phases.values()):
        said.append("This capture has no record of the copies, so their time is in the rest.")
    return said


def _cycle_json(cycle: Cycle) -> dict[str, Any]:
    return {
        "mode": cycle.mode,
        "verified": cycle.note["verified"] if cycle.note else None,
        "phases": {
            name: {
                "result": found.phase.result,
                "duration_ns": found.phase.duration_ns,
                "parts_ns": found.parts_ns,
                "ioctls": found.ioctl_count,
                "copied_bytes": found.copied_bytes,
                "accelerated_bytes": found.accelerated_bytes,
            }
            for name, found in cycle.phases.items()
        },
    }


def as_json(found: Comparison) -> dict[str, Any]:
    ceilings = found.meta.get("ceilings")
    return {
        "gpu": found.meta.get("gpu"),
        "driver": found.meta.get("driver"),
        "libcuda": found.meta.get("libcuda"),
        "dropped": found.meta.get("dropped"),
        "ceilings": ceilings and {f"{key}_bytes_per_s": rate for key, rate in ceilings.items()},
        "modes": {
            name: {
                "runs": len(mode.cycles),
                **{f"{phase}_ns": round(mode.phase_ns(phase)) for phase in MOVING},
                "total_ns": round(mode.median_ns),
                "speedup": found.speedup(mode),
                "verified": mode.verified,
            }
            for name, mode in found.modes.items()
        },
        "cycles": [_cycle_json(cycle) for cycle in found.cycles],
        "warnings": found.warnings,
    }
