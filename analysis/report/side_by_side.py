"""Several captures compared with the first of them."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptscope import text
from ckptscope.analysis.breakdown import ALL_PARTS, MOVING
from ckptscope.analysis.cycles import Comparison, Cycle
from ckptscope.analysis.report import summary
from ckptscope.analysis.report.summary import MODE_NAMES, PART_NAMES, TextTable

_SAME_SIZE = 0.1


def file_names(captures: Sequence[Comparison]) -> list[str]:
    """Name each by as little of its path as tells them apart."""
    paths = [found.capture.path.absolute() for found in captures]
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(path.parts[-depth:]).replace("//", "/") for path in paths]


class ModeOfCapture(NamedTuple):
    """The median cycle of one mode of one capture."""

    file: str
    found: Comparison
    cycle: Cycle

    @property
    def label(self) -> str:
        return f"{self.file} ({MODE_NAMES[self.cycle.mode]})"


def troubles(captures: Sequence[Comparison]) -> list[str]:
    """Return what went wrong in each of several captures, which is told before their times."""
    if len(captures) < 2:
        return []
    said = []
    for name, found in zip(file_names(captures), captures, strict=True):
        words = [each for each in summary.warnings(found) if each != summary.alarm(found)]
        if not found.modes:
            words.append("It holds no complete checkpoint and restore, so it is not compared.")
        said += [f"{name}: {' '.join(words)}"] * bool(words)
    return said


def entries(captures: Sequence[Comparison]) -> list[ModeOfCapture]:
    """Return them mode by mode, or nothing unless at least two captures have a complete cycle."""
    named = [pair for pair in zip(file_names(captures), captures, strict=True) if pair[1].modes]
    if len(named) < 2:
        return []
    modes = dict.fromkeys(mode for _, found in named for mode in found.modes)
    return [
        ModeOfCapture(name, found, found.modes[mode].typical)
        for mode in modes
        for name, found in named
        if mode in found.modes
    ]


def _baseline(every: Sequence[ModeOfCapture], entry: ModeOfCapture) -> ModeOfCapture | None:
    """The first capture's entry of the same mode, or else its first. Its own entries have none."""
    firsts = {first.cycle.mode: first for first in every if first.found is every[0].found}
    return None if entry.found is every[0].found else firsts.get(entry.cycle.mode, every[0])


def _pairs(every: Sequence[ModeOfCapture]) -> list[list[tuple[ModeOfCapture, ModeOfCapture]]]:
    """Pair each later capture with the first: in each mode that they share, or by its last."""
    by_capture: dict[int, list[tuple[ModeOfCapture, ModeOfCapture]]] = {}
    for new in every:
        if old := _baseline(every, new):
            by_capture.setdefault(id(new.found), []).append((old, new))
    return [
        [(old, new) for old, new in pairs if old.cycle.mode == new.cycle.mode] or pairs[-1:]
        for pairs in by_capture.values()
    ]


def _ratio(old: ModeOfCapture, new: ModeOfCapture) -> float:
    return max(old.cycle.moving_ns, 1) / max(new.cycle.moving_ns, 1)


def _how_fast(old: ModeOfCapture, new: ModeOfCapture) -> str:
    ratio = _ratio(old, new)
    how = f"{ratio:.1f} times as fast" if ratio > 1 else f"{1 / ratio:.1f} times as slow"
    return "about as fast" if how.startswith("1.0 ") else how


def headline(every: Sequence[ModeOfCapture]) -> str:
    sentences = []
    for pairs in _pairs(every):
        old, new = pairs[0]
        if len(pairs) > 1:
            sentences.append(f"{new.file} against {old.file}, by mode.")
            sentences += [
                f"{MODE_NAMES[b.cycle.mode].capitalize()}: {_how_fast(a, b)}." for a, b in pairs
            ]
        else:
            times = " against ".join(text.duration(each.cycle.moving_ns) for each in (new, old))
            sentences.append(f"{new.label} is {_how_fast(old, new)} as {old.label}: {times}.")
    return " ".join(sentences)


def _largest_change(old: ModeOfCapture, new: ModeOfCapture) -> str:
    before, after = summary.parts_of(old.cycle), summary.parts_of(new.cycle)
    part = max(ALL_PARTS, key=lambda name: abs(before[name] - after[name]))
    return (
        f"The largest change in {new.label} is in {summary.PART_PHRASES[part]}: from "
        f"{text.duration(before[part])} to {text.duration(after[part])}."
    )


def findings(every: Sequence[ModeOfCapture]) -> list[str]:
    """Return what changed most in each pair, and what makes two captures unlike."""
    said = []
    for pairs in _pairs(every):
        said += [_largest_change(*pair) for pair in pairs]
        sizes = [entry.cycle.size_bytes for entry in pairs[-1]]
        if max(sizes) - min(sizes) > _SAME_SIZE * max(sizes):
            said.append(f"They differ in size: {' and '.join(map(text.size, sizes))}.")
        machines = dict.fromkeys(summary.machine(entry.found.meta) for entry in pairs[-1])
        if len(machines) > 1:
            said.append(f"They differ in their machines: {'; and '.join(machines)}.")
    return said


def times_table(every: Sequence[ModeOfCapture]) -> TextTable:
    def against(entry: ModeOfCapture) -> list[str]:
        old = _baseline(every, entry)
        return [f"{_ratio(old, entry):.1f}x", old.label] if old else ["", ""]

    rows = [
        [
            entry.file,
            MODE_NAMES[entry.cycle.mode],
            text.size(entry.cycle.size_bytes),
            *(text.duration(entry.cycle.way_ns(name)) for name in MOVING),
            text.duration(entry.cycle.moving_ns),
            *against(entry),
        ]
        for entry in every
    ]
    return TextTable(["capture", "mode", "size", *MOVING, "both", "speed-up", "against"], rows, 2)


def parts_table(every: Sequence[ModeOfCapture]) -> TextTable:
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
    return TextTable(["capture", "mode", *(PART_NAMES[part] for part in shown)], rows, 2)
