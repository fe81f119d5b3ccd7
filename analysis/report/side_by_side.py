"""Several captures compared with the first of them."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptscope import text
from ckptscope.analysis.breakdown import ALL_PARTS, MOVING
from ckptscope.analysis.cycles import Comparison, Cycle
from ckptscope.analysis.report import summary
from ckptscope.analysis.report.summary import MODE_NAMES, PART_NAMES, Table

_SAME_SIZE = 0.1


def file_names(captures: Sequence[Comparison]) -> list[str]:
    """Name each by as little of its path as tells them apart."""
    paths = [found.capture.path.absolute() for found in captures]
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(path.parts[-depth:]).replace("//", "/") for path in paths]


class Entry(NamedTuple):
    """The median cycle of one mode of one capture."""

    file: str
    found: Comparison
    cycle: Cycle

    @property
    def label(self) -> str:
        return f"{self.file} ({MODE_NAMES[self.cycle.mode]})"


def entries(captures: Sequence[Comparison]) -> list[Entry]:
    """Return nothing unless at least two captures have a complete cycle."""
    if sum(bool(found.modes) for found in captures) < 2:
        return []
    named = zip(file_names(captures), captures, strict=True)
    return [Entry(name, c, mode.typical) for name, c in named for mode in c.modes.values()]


def _pairs(every: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    """Pair each later capture with the first: by the last mode that they share, if there is one."""
    firsts = {entry.cycle.mode: entry for entry in every if entry.found is every[0].found}
    later = sorted(every[len(firsts) :], key=lambda entry: entry.cycle.mode in firsts)
    best = {id(entry.found): entry for entry in later}
    return [(firsts.get(e.cycle.mode, every[0]), e) for e in every if best.get(id(e.found)) is e]


def _ratio(old: Entry, new: Entry) -> float:
    return max(old.cycle.moving_ns, 1) / max(new.cycle.moving_ns, 1)


def headline(every: Sequence[Entry]) -> str:
    sentences = []
    for old, new in _pairs(every):
        ratio = _ratio(old, new)
        how = f"{ratio:.1f} times as fast as" if ratio > 1 else f"{1 / ratio:.1f} times as slow as"
        how = "about as fast as" if how.startswith("1.0 ") else how
        times = (text.duration(entry.cycle.moving_ns) for entry in (new, old))
        sentences.append(f"{new.label} is {how} {old.label}: {' against '.join(times)}.")
    return " ".join(sentences)


def findings(every: Sequence[Entry]) -> list[str]:
    """Return what changed most in each pair, and what makes a pair unlike."""
    said = []
    for old, new in _pairs(every):
        before, after = summary.parts_of(old.cycle), summary.parts_of(new.cycle)
        part = max(ALL_PARTS, key=lambda name: abs(before[name] - after[name]))
        said.append(
            f"The largest change in {new.file} is in {summary.PART_PHRASES[part]}: from "
            f"{text.duration(before[part])} to {text.duration(after[part])}."
        )
        sizes = old.cycle.size_bytes, new.cycle.size_bytes
        if max(sizes) - min(sizes) > _SAME_SIZE * max(sizes):
            said.append(f"They differ in size: {' and '.join(map(text.size, sizes))}.")
        machines = dict.fromkeys(summary.machine(entry.found.meta) for entry in (old, new))
        if len(machines) > 1:
            said.append(f"They differ in their machines: {'; and '.join(machines)}.")
    return said


def times_table(every: Sequence[Entry]) -> Table:
    rows = [
        [
            entry.file,
            MODE_NAMES[entry.cycle.mode],
            text.size(entry.cycle.size_bytes),
            *(text.duration(entry.cycle.way_ns(name)) for name in MOVING),
            text.duration(entry.cycle.moving_ns),
            "" if entry is every[0] else f"{_ratio(every[0], entry):.1f}x",
        ]
        for entry in every
    ]
    return Table(["capture", "mode", "size", *MOVING, "both", "speed-up"], rows, 2)


def parts_table(every: Sequence[Entry]) -> Table:
    parts = [summary.parts_of(entry.cycle) for entry in every]
    shown = [part for part in ALL_PARTS if any(each[part] for each in parts)]
    rows = [
        [
            entry.file,
            MODE_NAMES[entry.cycle.mode],
            *(text.duration(mine[part]) if mine[part] else "-" for part in shown),
        ]
        for entry, mine in zip(every, parts, strict=True)
    ]
    return Table(["capture", "mode", *(PART_NAMES[part] for part in shown)], rows, 2)
