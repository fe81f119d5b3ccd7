"""Write a capture in the formats of other tools."""

import csv
import io
import json
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ckptscope import files, text
from ckptscope.analysis import call_table
from ckptscope.analysis.export.perfetto import trace_events
from ckptscope.analysis.export.scrub import scrub_into
from ckptscope.analysis.outline import Outline
from ckptscope.analysis.selection import EVERYTHING, Chosen, Selection
from ckptscope.tracer.capture.jsonl import export_jsonl
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Kind, Record

_CSV = files.CSV._replace(starts=(b"call,phase,name,",))
_GROUP_ROWS = 16384
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def _flat(value: Any) -> Any:
    """Fields become JSON. Parquet and CSV take only valid UTF-8, which a path need not be."""
    if isinstance(value, dict):
        return _encode(value)
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return _flat(value)
    value = text.printable(value)
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value


def _csv(capture: CaptureFile, chosen: Chosen, file: BinaryIO) -> None:
    stream = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(stream)
    writer.writerow(call_table.COLUMNS)
    writer.writerows(map(_cell, row) for row in call_table.rows(capture, chosen))
    stream.detach()


def _parquet(capture: CaptureFile, chosen: Chosen, file: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    kinds = call_table.COLUMNS.items()
    schema = pa.schema([(name, pa.int64() if kind is int else pa.string()) for name, kind in kinds])
    rows = (tuple(map(_flat, row)) for row in call_table.rows(capture, chosen))
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while group := list(islice(rows, _GROUP_ROWS)):
            writer.write_table(pa.table(list(zip(*group, strict=True)), schema=schema))


def _records(capture: CaptureFile, chosen: Chosen) -> Iterator[Record]:
    """Yield the chosen records, with the command that began each chosen phase."""
    phases = [chosen.outline.phases[index] for index in chosen.indices]
    began = {(phase.pid, phase.start_ns) for phase in phases}
    for block in capture.blocks():
        picked = chosen.rows(block.rows)
        reads = np.flatnonzero(block.rows["kind"] == Kind.READ)
        ends = block.rows[reads][["pid", "end_ns"]].tolist()
        picked[reads] |= np.array([end in began for end in ends], bool)
        yield from block.records(picked)


def _jsonl(capture: CaptureFile, chosen: Chosen, file: BinaryIO) -> None:
    file.writelines(map(str.encode, export_jsonl(capture, _records(capture, chosen))))


def _trace_lines(capture: CaptureFile, chosen: Chosen) -> Iterator[str]:
    yield '{"displayTimeUnit":"ns","traceEvents":['
    for index, event in enumerate(trace_events(capture, chosen)):
        yield ("\n" if index == 0 else ",\n") + _encode(event)
    yield "\n]}\n"


def _perfetto(capture: CaptureFile, chosen: Chosen, file: BinaryIO) -> None:
    file.writelines(map(str.encode, _trace_lines(capture, chosen)))


FORMATS = {"csv": _csv, "parquet": _parquet, "jsonl": _jsonl, "perfetto": _perfetto}


_KINDS = {"csv": _CSV, "parquet": files.PARQUET, "jsonl": files.JSON, "perfetto": files.JSON}


def export(
    capture: CaptureFile,
    output: Path,
    format: str,
    scrubbed: bool = False,
    selection: Selection = EVERYTHING,
) -> None:
    """Write the selected calls. `output` appears whole or not at all."""
    files.check_output(output, capture.path, kind=_KINDS[format])
    chosen = Chosen(Outline(capture), selection).check_not_empty()
    with tempfile.TemporaryFile() as scratch, files.replacing(output, _KINDS[format]) as file:
        if scrubbed:  # into a file without a name, which no signal can leave behind
            scrub_into(capture, scratch)
            scratch.flush()
            capture = CaptureFile(f"/proc/self/fd/{scratch.fileno()}")
        FORMATS[format](capture, chosen, file)
