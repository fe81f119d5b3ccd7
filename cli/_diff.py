"""A comparison of two captures, as text and as JSON."""

from itertools import groupby
from typing import Any

from ckptscope import text
from ckptscope.analysis.diff.comparison import Diff, FieldDiff, NameDiff, PhaseDiff, Totals
from ckptscope.analysis.diff.sides import Side
from ckptscope.cli._output import print_table

_SLOWEST, _EDITS, _RUNS, _FIELDS = 3, 5, 4, 12  # shown unless verbose


def _counted(one: Side | Totals | FieldDiff | None) -> dict[str, Any] | None:
    """A tuple cannot have a field called `count`."""
    if one is None:
        return None
    fields = one._asdict()
    return {"count": fields.pop("calls"), **fields}


def as_json(diff: Diff) -> dict[str, Any]:
    phases = [
        {
            "phase": phase.phase,
            "number": phase.number,
            "same": phase.same,
            "a": _counted(phase.a),
            "b": _counted(phase.b),
            "names": [n._asdict() | {"a": _counted(n.a), "b": _counted(n.b)} for n in phase.names],
            "order": [edit._asdict() for edit in phase.edits],
            "fields": list(map(_counted, phase.fields)),
        }
        for phase in diff.phases
    ]
    return {"same": diff.same, "warnings": diff.warnings, "phases": phases}


def _pair(a: object, b: object) -> str:
    return str(a) if a == b else f"{a} -> {b}"


def _row(one: NameDiff) -> tuple[str, ...]:
    a, b = one.a, one.b
    sizes = _pair(text.size(a.bytes), text.size(b.bytes))
    if a.bytes != b.bytes and "->" not in sizes:
        sizes = f"{a.bytes} B -> {b.bytes} B"
    return (
        f"{' ' if one.same else '*'} {one.name}",
        _pair(a.calls, b.calls),
        _pair(a.failed, b.failed) if a.failed or b.failed else "",
        sizes if a.bytes or b.bytes else "",
        _pair(text.duration(a.total_ns), text.duration(b.total_ns)),
    )


def _runs(names: list[str], verbose: bool) -> str:
    counted = [(name, len(list(run))) for name, run in groupby(names)]
    shown = counted if verbose else counted[:_RUNS]
    words = [name if count == 1 else f"{name} x{count}" for name, count in shown]
    more = sum(count for _, count in counted[len(shown) :])
    return text.printable(", ".join([*words, f"...{more} more"] if more else words))


def _print_fields(fields: list[FieldDiff], verbose: bool) -> None:
    """Unless `verbose`, a field that changed in many ways is shown once."""
    by_field: dict[object, list[FieldDiff]] = {}
    for one in fields:
        by_field.setdefault(one if verbose else (one.name, one.field), []).append(one)
    for first, *others in list(by_field.values())[: None if verbose else _FIELDS]:
        times = f" (x{first.calls})" if first.calls > 1 else ""
        more = f", and otherwise in {sum(one.calls for one in others)} more" if others else ""
        change = f"{first.name} {first.field}: {first.a} -> {first.b}{times}{more}"
        print(text.printable(f"  ~ at {first.a_index}: {change}"))
    if not verbose and len(by_field) > _FIELDS:
        print(f"  ...{len(by_field) - _FIELDS} more fields")


def _title(phase: PhaseDiff, of_job: bool) -> str:
    sides = [side for side in (phase.a, phase.b) if side]
    labels: dict[str, list[object]] = {
        "cycle ": [side.cycle for side in sides],
        "": [side.mode for side in sides],
    }
    about = [f"{name}{_pair(*both)}" for name, both in labels.items() if len(set(both)) > 1]
    if of_job:
        about.append(f"pid {_pair(sides[0].pid, sides[-1].pid)}")
    title = text.printable(phase.phase) + (f":{phase.number}" if phase.number > 1 else "")
    return f"{title} ({', '.join(about)})" if about else title


def _print_phase(phase: PhaseDiff, title: str, verbose: bool) -> None:
    a, b = phase.a, phase.b
    if not a or not b:
        print(f"{title}: only in {'A' if a else 'B'}")
        return
    facts = ["same calls, order, sizes and arguments" if phase.same else "differs"]
    if a.duration_ns is not None and b.duration_ns is not None:
        facts.append(_pair(text.duration(a.duration_ns), text.duration(b.duration_ns)))
    if a.result != b.result:
        results = ("no reply" if side.result is None else side.result for side in (a, b))
        facts.append(f"result {_pair(*results)}")
    print(f"{title}: {'; '.join(facts)}")
    shown = [n for rank, n in enumerate(phase.names) if verbose or rank < _SLOWEST or not n.same]
    if shown:
        print_table(("  name", "count", "failed", "size", "time"), map(_row, shown))
    for edit in phase.edits if verbose else phase.edits[:_EDITS]:
        for sign, index, names in (("-", edit.a_index, edit.a), ("+", edit.b_index, edit.b)):
            if names:
                print(f"  {sign} at {index}: {_runs(names, verbose)}")
    if not verbose and len(phase.edits) > _EDITS:
        print(f"  ...{len(phase.edits) - _EDITS} more changes of order")
    _print_fields(phase.fields, verbose)
    if shown:
        print()


def print_diff(diff: Diff, verbose: bool = False) -> None:
    pids = [{p.a.pid for p in diff.phases if p.a}, {p.b.pid for p in diff.phases if p.b}]
    for phase in diff.phases:
        _print_phase(phase, _title(phase, max(map(len, pids)) > 1), verbose)
