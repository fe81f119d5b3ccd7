"""List, show, compare, add and check the tables of the driver's interface.

DIR is a checkout of NVIDIA/open-gpu-kernel-modules at a release's tag.

Example: ckptscope abi show 580.142 NVOS54_PARAMETERS
"""

import argparse
from pathlib import Path

from ckptscope.cli._actions import add_actions
from ckptscope.cli._output import note, print_json, print_table
from ckptscope.errors import Error, UsageError
from ckptscope.nvheaders import compiler, diff, tables
from ckptscope.nvheaders.checkout import Checkout
from ckptscope.nvheaders.lookup import find_struct


def configure(parser: argparse.ArgumentParser) -> None:
    _, show, compare, *with_checkout = add_actions(parser, _list, _show, _diff, _import, _check)
    show.add_argument("version", metavar="VERSION", help="a driver version")
    show.add_argument("struct", metavar="STRUCT", help="as the headers spell it")
    compare.add_argument("a", metavar="A", help="the older version")
    compare.add_argument("b", metavar="B", help="the newer version")
    compare.add_argument(
        "--capture", type=Path, metavar="CAPTURE", help="only what the calls in this capture use"
    )
    for action in with_checkout:
        action.add_argument("dir", metavar="DIR", help="a checkout of the headers")


def run(args: argparse.Namespace) -> None:
    args.action(args)


def _table(version: str) -> tables.Table:
    if not tables.VERSION.fullmatch(version):
        raise UsageError(f"{version!r} is not a driver version. `ckptscope abi list` has some.")
    branch = version.partition(".")[0]
    if not any(known.partition(".")[0] == branch for known in tables.available()):
        return tables.load(version)  # refuses: another branch's table would mislead
    table = tables.select(version)
    if notice := tables.notice(version, table):
        note(notice)
    return table


def _list(args: argparse.Namespace) -> None:
    """List the tables there are.

    Example: ckptscope abi list
    """
    rows = []
    for version, path in tables.available().items():
        table = tables.load(version)
        rows.append(
            {
                "version": version,
                "source": "bundled" if path.parent == tables.BUNDLED else "user",
                "commit": table.commit,
                "escapes": len(table.escapes),
                "controls": len(table.controls),
                "classes": len(table.classes),
                "uvm": len(table.uvm),
                "structs": len(table.struct_names),
            }
        )
    if args.json:
        print_json(rows)
    else:
        cells = [[f"{value or '-'!s:.14}" for value in row.values()] for row in rows]
        print_table(list(rows[0]), cells, left=3)


def _show(args: argparse.Namespace) -> None:
    """Print a struct, or that of a control, class or escape.

    Example: ckptscope abi show 580.142 NVOS54_PARAMETERS
    """
    layout = find_struct(_table(args.version), args.struct)
    if args.json:
        fields = [{"name": f.name, "offset": f.offset, "size": f.size} for f in layout.fields]
        print_json({"name": layout.name, "size": layout.size, "fields": fields})
        return
    print(f"{'union' if layout.union else 'struct'} {layout.name}: {layout.size} bytes")
    rows = [(f.name, f.spelled_type(), str(f.offset), str(f.size)) for f in layout.fields]
    print_table(("field", "type", "offset", "size"), rows, left=2)


def _cell(change: diff.Change, value: int | str | None) -> str:
    if isinstance(value, int) and change.kind not in ("struct", "field"):
        return hex(value)
    return "-" if value in (None, "") else str(value)


def _diff(args: argparse.Namespace) -> None:
    """Say what was added, removed, resized or moved between two versions.

    A version without a table gets the nearest of its branch, with a notice.

    Example: ckptscope abi diff 580.178.04 590.48.01 --capture cycle.ckpt
    """
    old, new = _table(args.a), _table(args.b)
    changes = list(diff.changes(old, new))
    if args.capture:
        from ckptscope.analysis.usage import used_changes  # NumPy is slow to load
        from ckptscope.tracer.capture.reader import CaptureFile

        changes = used_changes(capture := CaptureFile(args.capture), changes, old, new)
        for warning in capture.warnings:
            note(warning)
    if args.json:
        print_json([change._asdict() for change in changes])
    elif not changes:
        where = f" in what {args.capture} uses" if args.capture else ""
        note(f"The tables of {old.version} and {new.version} do not differ{where}.")
    else:
        for change in changes:
            values = f"{_cell(change, change.old)} -> {_cell(change, change.new)}"
            print(f"{change.kind:8}{change.change:11}{change.name}  {values}")


def _import(args: argparse.Namespace) -> None:
    """Add a checkout's table to your data folder.

    Example: ckptscope abi import open-gpu-kernel-modules
    """
    checkout = Checkout(Path(args.dir))
    from ckptscope.nvheaders import importer

    path = tables.save(importer.read(checkout), tables.user_folder())
    note(f"Wrote the table for {checkout.version} to {path}.")
    if args.json:
        print_json({"version": checkout.version, "path": str(path)})


def _check(args: argparse.Namespace) -> None:
    """Compare a checkout's table with the C compiler (CC).

    Example: ckptscope abi check open-gpu-kernel-modules
    """
    checkout = Checkout(Path(args.dir))
    result = compiler.check(tables.load(checkout.version), checkout)
    if args.json:
        print_json({"version": checkout.version, **result._asdict()})
    else:
        print(*result.disagreements, f"{checkout.version}: {result.summary()}", sep="\n")
    if result.disagreements:
        raise Error(
            "The table does not match these headers. "
            f"`ckptscope abi import {args.dir}` makes one from them."
        )
