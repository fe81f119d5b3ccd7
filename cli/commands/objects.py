"""Print the driver's tree of clients, devices, channels and memory.

By default, the objects that were alive when the capture ended; with --cycle, --mode or --phase, as
the last selected phase left them. Here a bare --phase means the first of that name, and `running`
is the time before the first phase. Times are seconds since the first call.

Example: ckptscope objects cycle.ckpt --phase checkpoint --changes
"""

import argparse
from pathlib import Path

from ckptscope import text
from ckptscope.analysis.calls import first_start_ns
from ckptscope.analysis.objects import END, History, ObjectChange, depth_first
from ckptscope.cli._arguments import add_json
from ckptscope.cli._notices import reading
from ckptscope.cli._output import note, print_json, print_table
from ckptscope.cli._selection import add_selection, selection
from ckptscope.decoders.objects import Moment, Object
from ckptscope.errors import UsageError

_MAX_INDENT = 16


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("capture", type=Path, metavar="CAPTURE", help="the capture to read")
    parser.add_argument("--all", action="store_true", help="every object that there ever was")
    parser.add_argument("--changes", action="store_true", help="what was made and freed, in order")
    add_selection(parser)
    add_json(parser)


def _cells(history: History, one: Object, at_ns: int | None) -> list[str]:
    """Its handle, its size, and where it lies."""
    places = [
        f"{mapping.space} {mapping.address:#x}"
        for mapping in one.mappings
        if at_ns is None or mapping.mapped_ns <= at_ns < (mapping.unmapped_ns or END + 1)
    ]
    if old := history.replaces.get(one):
        places.append(f"was {old.handle:#x}")
    for verb, ranges in (("restored from", history.restored_from), ("saved to", history.saved_to)):
        if found := ranges.get(one):
            places.append(f"{verb} {found.offset:#x}+{found.length:#x}")
    return [f"{one.handle:#x}", text.size(one.size) if one.size else "", ", ".join(places)]


def _when(moment: Moment | None, origin_ns: int) -> str:
    return f"{(moment.ns - origin_ns) / 1e9:.6f} {moment.phase}" if moment else ""


def _print_changes(history: History, changes: list[ObjectChange], origin_ns: int) -> None:
    rows = [
        (
            _when(moment, origin_ns),
            "freed with parent" if change == "freed" and one.freed_with_parent else change,
            one.class_name,
            *_cells(history, one, None),
        )
        for moment, change, one in changes
    ]
    print_table(("when", "change", "class", "handle", "size", "where"), rows, left=6)


def _print_tree(
    history: History, objects: list[Object], at: dict[int, int], origin_ns: int
) -> None:
    rows = []
    for depth, one in depth_first(objects):
        owner = f" (pid {one.pid})" if one.pid and not depth else ""
        handle, size, places = _cells(history, one, at.get(one.pid))
        lifetime = _when(one.made, origin_ns), _when(one.freed, origin_ns)
        name = "  " * min(depth, _MAX_INDENT) + one.class_name + owner
        rows.append((name, handle, size, *lifetime, places))
    print_table(("class", "handle", "size", "made", "freed", "where"), rows, left=6)


def run(args: argparse.Namespace) -> None:
    if args.all and (args.phase or args.cycle or args.mode or args.changes):
        raise UsageError(
            "--all shows the whole capture as a tree: of the other flags, it takes only --pid"
        )
    wanted = selection(args)
    with reading(args.capture) as capture:
        history, origin_ns = History(capture), first_start_ns(capture)
    if history.undecoded:
        note(f"{history.undecoded} calls could not be decoded, so the tree may be incomplete.")
    if args.changes:
        changes = history.selected_changes(wanted)
        if args.json:
            print_json([{"change": c.change, **history.as_json(c.object)} for c in changes])
        elif changes:
            _print_changes(history, changes, origin_ns)
        else:
            note("No object was made or freed then.")
        return
    objects, at = (history.every(wanted), {}) if args.all else history.alive(wanted)
    if args.json:
        print_json([history.as_json(one) for one in objects])
    elif objects:
        _print_tree(history, objects, at, origin_ns)
    else:
        note(f"No object was alive then. The capture has {len(history.objects)}: see --all.")
