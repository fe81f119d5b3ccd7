"""Which parts of the driver's interface a capture uses."""

from collections.abc import Iterable, Iterator

import numpy as np

from ckptscope.analysis.distinct import Distinct
from ckptscope.decoders.call import DecodedCall
from ckptscope.nvheaders import tables
from ckptscope.nvheaders.diff import Change
from ckptscope.nvheaders.table import Table
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Kind


def _names_in(call: DecodedCall) -> tuple[str | None, ...]:
    payloads = (call.args, call.params, *call.pointed.values())
    return (call.name, call.escape, call.status, *(data.type for data in payloads if data))


def _types_taken(table: Table, names: set[str]) -> Iterator[str | None]:
    for entries in (table.controls, table.classes, table.uvm):
        yield from (entry.type for entry in entries.values() if entry.name in names)
    for escape in table.escapes.values():
        yield from escape.types if escape.name in names else ()


def _with_inner_types(table: Table, types: Iterable[str | None]) -> set[str]:
    found: set[str] = set()
    waiting = list(types)
    while waiting:
        if (name := waiting.pop()) and name not in found and (layout := table.struct(name)):
            found.add(name)
            waiting += [layout.name, *(field.type for field in layout.fields)]
    return found


def used_changes(
    capture: CaptureFile, changes: Iterable[Change], old: Table, new: Table
) -> list[Change]:
    """Keep the changes to the capture's calls and statuses, and to the structs that they take."""
    used = set[str]()
    distinct = Distinct(tables.select(capture.meta.get("driver")), _names_in)
    for block in capture.blocks():
        for names in set(distinct.of(block, np.asarray(block.rows["kind"] == Kind.IOCTL))):
            used.update(filter(None, names))
    for table in (old, new):
        used |= _with_inner_types(table, [*used, *_types_taken(table, used)])
    return [
        change
        for change in changes
        if (change.name.rpartition(".")[0] if change.kind == "field" else change.name) in used
    ]
