"""A comparison as sentences and tables, the same for the terminal and the page.

Every time given for a mode is that of one cycle, its median, so that they all agree.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ckptscope import text
from ckptscope.analysis.breakdown import ALL_PARTS, MOVING, PARTS
from ckptscope.analysis.cycles import MODES, Comparison, Cycle, Mode
from ckptscope.analysis.explain.explanation import Explanation, cycles_text
from ckptscope.analysis.report.flow import flow_rate
from ckptscope.analysis.secrets import program_name, without_arguments
from ckptscope.tracer import host
from ckptscope.tracer.capture.meta import Meta

PART_NAMES = {
    "map": "map",
    "copy": "copy",
    "dma_wait": "waiting for DMA",
    "unmap": "unmap",
    "ioctls": "ioctls",
    "rest": "the rest",
    "digest": "digests",
    "transfer": "transfer",
    "remap": "remap",
    "store": "store",
}
PART_PHRASES = {
    "map": "mapping the staging buffer, with its page faults",
    "copy": "copying through the staging buffer",
    "dma_wait": "waiting for DMA",
    "unmap": "unmapping the staging buffer",
    "ioctls": "the driver's ioctls",
    "rest": "time outside recorded calls",
    "digest": "digesting memory on the GPU",
    "transfer": "the direct transfer",
    "remap": "unmapping and mapping GPU memory",
    "store": "the store's own work",
}
MODE_NAMES = {
    "stock": "stock",
    "fast": "fast",
    "kept": "fast, kept buffer",
    "direct": "direct",
    "direct-kept": "direct, kept copy",
    "parked": "parked",
}
_HOW = {
    "stock": "stock",
    "fast": "accelerated",
    "kept": "with a kept buffer",
    "direct": "by the direct path",
    "direct-kept": "direct with a kept copy",
    "parked": "with the context kept",
}
DATA_WORDS = {True: "verified", False: "WRONG", None: "not checked"}


class TextTable(NamedTuple):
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
    command = meta.get("command")
    return program_name(command) if command else meta.get("about", "unknown program")


def link(meta: Meta) -> str:
    if not (rates := meta.get("ceilings")):
        return "The link was not measured; `ckptscope cycle` does that."
    return (
        f"The link: pinned {text.rate(rates['pinned_out'])} out and "
        f"{text.rate(rates['pinned_in'])} in; pageable {text.rate(rates['pageable_out'])} out and "
        f"{text.rate(rates['pageable_in'])} in."
    )


def alarm(found: Comparison) -> str | None:
    """Return the warning that must come before all else, if any data was wrong."""
    if not found.wrong:
        return None
    return (
        f"The data was WRONG after {cycles_text(found.wrong)}. The times below do not measure a "
        "working checkpoint. Do not use that mode on this machine."
    )


def warnings(found: Comparison) -> list[str]:
    said = (without_arguments(warning, found.meta) for warning in found.warnings)
    return [*filter(None, [alarm(found)]), *said]


def what_is_timed(cycle: Cycle) -> str:
    return " + ".join(cycle.timed).capitalize()


def headline(found: Comparison) -> str:
    if not found.modes:
        return "This capture holds no complete checkpoint and restore."
    first, *others = found.modes.values()
    if len(others) > 2:  # the quickest of each path stands for it
        paths = ([m for m in others if (m.name in MODES) == staged] for staged in (True, False))
        others = [min(modes, key=lambda m: m.typical.moving_ns) for modes in paths if modes]
    cycle = first.typical
    sentence = what_is_timed(cycle)
    sentence += f" of {text.size(cycle.size_bytes)}" if cycle.size_bytes else ""
    sentence += f" in {len(cycle.ranks)} processes" if len(cycle.ranks) > 1 else ""
    sentence += f" took {text.duration(cycle.moving_ns)} {_HOW[first.name]}"
    for mode in others:
        sentence += f"; {text.duration(mode.typical.moving_ns)} {_HOW[mode.name]}"
        if (speedup := _speedup(found, mode)) and mode.verified is not False:
            sentence += f" ({speedup:.1f} times as fast)"
    return sentence + "."


def _speedup(found: Comparison, mode: Mode) -> float | None:
    stock = found.modes.get("stock")
    if not stock or stock is mode:
        return None
    return stock.typical.moving_ns / max(mode.typical.moving_ns, 1)


def parts_of(cycle: Cycle) -> dict[str, int]:
    """Return the parts of the cycle's timed phases, which add up to `moving_ns`."""
    phases = [cycle.phases[name].parts_ns for name in cycle.timed]
    return {part: sum(parts.get(part, 0) for parts in phases) for part in ALL_PARTS}


def largest_part(cycle: Cycle) -> str:
    part, ns = max(parts_of(cycle).items(), key=lambda item: item[1])
    share = f"{ns / max(cycle.moving_ns, 1):.0%}"
    return (
        f"{PART_PHRASES[part]}: {text.duration(ns)} of {text.duration(cycle.moving_ns)} ({share})"
    )


def findings(found: Comparison, explained: Sequence[Explanation]) -> list[str]:
    """Return where each mode's time goes, and which cycles stood out and why."""
    said = [
        f"{MODE_NAMES[name].capitalize()}: the largest part is {largest_part(mode.typical)}."
        for name, mode in found.modes.items()
    ]
    apart = [(one, one.stands_out[0]) for one in explained if one.siblings and one.stands_out]
    apart.sort(key=lambda pair: -pair[1].lost_ns)
    said += [
        f"Cycle {one.cycle} ({MODE_NAMES[one.mode]}) lost {text.duration(cause.lost_ns)} in its "
        f"{cause.phase} against the cycles like it: {cause.title[0].lower()}{cause.title[1:]}."
        for one, cause in apart[:2]
    ]
    if more := sorted(one.cycle for one, _ in apart[2:]):
        said.append(f"Less was lost in {cycles_text(more)}.")
    if not apart and any(one.siblings for one in explained):
        said.append("No cycle stands out from those like it.")
    return said


def _time(cycle: Cycle, name: str) -> str:
    ns = cycle.way_ns(name) if name in MOVING else cycle.phase_ns(name)
    return text.duration(ns) if ns else "-"


def _effective_rate(cycle: Cycle, name: str) -> float:
    """Over the whole phase, fixed costs included."""
    return cycle.moved_bytes(name) * 1e9 / max(cycle.way_ns(name), 1)


def _rate(found: Comparison, cycle: Cycle, name: str) -> str:
    if not cycle.way_ns(name):
        return "-"
    rate = _effective_rate(cycle, name)
    pinned = found.ceiling("pinned", name)
    return text.rate(rate) + (f" ({rate / pinned:.0%})" if pinned else "")


def modes_table(found: Comparison) -> TextTable:
    rows = []
    for mode in found.modes.values():
        totals, cycle = sorted(cycle.moving_ns / 1e9 for cycle in mode.cycles), mode.typical
        speedup = _speedup(found, mode)
        rows.append(
            [
                MODE_NAMES[mode.name],
                str(len(totals)),
                str(cycle.number),
                *(_time(cycle, name) for name in MOVING),
                text.duration(cycle.moving_ns),
                f"{totals[0]:.2f}-{totals[-1]:.2f} s",
                f"{speedup:.1f}x" if speedup else "",
                *(_rate(found, cycle, name) for name in MOVING),
                DATA_WORDS[mode.verified],
            ]
        )
    share = " (of link)" if "ceilings" in found.meta else ""
    header = ["mode", "runs", "median cycle", *MOVING, "both", "range", "speed-up"]
    return TextTable([*header, f"out{share}", f"in{share}", "data"], rows)


def about_rates(found: Comparison) -> list[str]:
    """Return what belongs right below the table of modes: what its rates are, and why one is
    above the link's."""
    if not found.modes:
        return []
    said = ["Out and in are effective rates: all the memory, over the whole phase."]
    for cycle in shown_cycles(found):
        for name in MOVING:
            pinned, phase = found.ceiling("pinned", name), cycle.phases.get(name)
            if not (pinned and phase and phase.direct.moved < phase.direct.total):
                continue
            if (share := _effective_rate(cycle, name) / pinned) > 1:
                said.append(
                    f"The {name} ({MODE_NAMES[cycle.mode]}) shows {share:.0%} of the link because "
                    f"only {text.size(phase.direct.moved + phase.copied_bytes)} of "
                    f"{text.size(cycle.moved_bytes(name))} had to cross it."
                )
    return said


def shown_cycles(found: Comparison) -> list[Cycle]:
    """Return each mode's median cycle, or what there is of cycles that did not complete."""
    return [mode.typical for mode in found.modes.values()] or found.cycles[-3:]


def phases_table(found: Comparison) -> TextTable:
    phases = [(cycle, *item) for cycle in shown_cycles(found) for item in cycle.phases.items()]
    parts = [p for p in ALL_PARTS if p in PARTS or any(one.parts_ns.get(p) for *_, one in phases)]
    parts.sort(key="rest".__eq__)
    rows = [
        [
            MODE_NAMES[cycle.mode],
            name,
            text.duration(phase.phase.duration_ns),
            *(text.duration(ns) if (ns := phase.parts_ns.get(part)) else "-" for part in parts),
            str(phase.ioctl_count),
        ]
        for cycle, name, phase in phases
    ]
    return TextTable(
        ["mode", "phase", "total", *(PART_NAMES[p] for p in parts), "ioctl count"], rows, 2
    )


def ranks_table(found: Comparison) -> TextTable:
    """Return each rank of a job beside the whole. It has no rows for a single process."""
    rows = []
    if len({pid for cycle in found.cycles for pid in cycle.ranks}) > 1:
        for whole in shown_cycles(found):
            ranks = {str(pid): whole.of_rank(pid) for pid in whole.ranks}
            rows += [
                [
                    MODE_NAMES[whole.mode],
                    who,
                    text.size(cycle.size_bytes),
                    *(_time(cycle, name) for name in MOVING),
                    text.duration(cycle.moving_ns),
                ]
                for who, cycle in (ranks | {"the job": whole} if len(ranks) > 1 else ranks).items()
            ]
    return TextTable(["mode", "pid", "size", *MOVING, "both"], rows, 2)


def direct_table(found: Comparison) -> TextTable:
    """Return how much of its memory the direct path had to move."""
    rows = [
        [
            MODE_NAMES[cycle.mode],
            name,
            text.size(direct.total),
            text.size(direct.zeros),
            text.size(direct.unchanged),
            f"{text.size(direct.moved)} ({direct.moved / direct.total:.0%})",
            text.size(phase.copied_bytes),
            text.rate(rate) if (rate := flow_rate(phase)) else "-",
        ]
        for cycle in shown_cycles(found)
        for name, phase in cycle.phases.items()
        if (direct := phase.direct).total
    ]
    header = ["mode", "phase", "direct path", "zeros", "unchanged", "moved", "staging path"]
    return TextTable([*header, "flow rate"], rows, 2)


def cycles_table(found: Comparison, explained: Sequence[Explanation]) -> TextTable:
    several = len({pid for cycle in found.cycles for pid in cycle.ranks}) > 1
    rows = [
        [
            str(cycle.number),
            MODE_NAMES[cycle.mode] if cycle.complete else "incomplete",
            *[", ".join(map(str, cycle.ranks))] * several,
            "; ".join(f"{c.title} ({text.duration(c.lost_ns)})" for c in one.stands_out[:2]),
            text.size(cycle.size_bytes),
            *(_time(cycle, name) for name in ("lock", *MOVING)),
            text.duration(cycle.moving_ns),
            DATA_WORDS[cycle.verified],
        ]
        for cycle, one in zip(found.cycles, explained, strict=True)
    ]
    header = ["cycle", "mode", *["pids"] * several, "stands out", "size", "lock", *MOVING, "both"]
    return TextTable([*header, "data"], rows, 3 + several)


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
    if any(len(cycle.ranks) > 1 for cycle in found.cycles):
        said.append("A job's phase lasts while any rank is in it, so ranks' times may overlap.")
    moving = [c.phases[name] for c in found.cycles for name in MOVING if name in c.phases]
    if found.modes and moving and not any(p.copied_bytes or len(p.steps) for p in moving):
        said.append("This capture has no record of the copies, so their time is in the rest.")
    return said
