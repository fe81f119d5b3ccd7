"""Write a capture in the formats of other tools."""

import csv
import io
import json
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from ckptscope import text
from ckptscope.analysis import call_table
from ckptscope.analysis.export.perfetto import trace_events
from ckptscope.analysis.export.scrub import scrub
from ckptscope.files import check_output, replacing
from ckptscope.tracer.capture.jsonl import export_jsonl
from ckptscope.tracer.capture.reader import CaptureFile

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


def _csv(capture: CaptureFile, file: BinaryIO) -> None:
    stream = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(stream)
    writer.writerow(call_table.COLUMNS)
    writer.writerows(map(_cell, row) for row in call_table.rows(capture))
    stream.detach()


def _parquet(capture: CaptureFile, file: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    kinds = call_table.COLUMNS.items()
    schema = pa.schema([(name, pa.int64() if kind is int else pa.string()) for name, kind in kinds])
    rows = (tuple(map(_flat, row)) for row in call_table.rows(capture))
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while group := list(islice(rows, _GROUP_ROWS)):
            writer.write_table(pa.table(list(zip(*group, strict=True)), schema=schema))


def _jsonl(capture: CaptureFile, file: BinaryIO) -> None:
    file.writelines(map(str.encode, export_jsonl(capture)))


def _trace_lines(capture: CaptureFile) -> Iterator[str]:
    yield '{"displayTimeUnit":"ns","traceEvents":['
    for index, event in enumerate(trace_events(capture)):
        yield ("\n" if index == 0 else ",\n") + _encode(event)
    yield "\n]}\n"


def _perfetto(capture: CaptureFile, file: BinaryIO) -> None:
    file.writelines(map(str.encode, _trace_lines(capture)))


FORMATS = {"csv": _csv, "parquet": _parquet, "jsonl": _jsonl, "perfetto": _perfetto}


def export(capture: CaptureFile, output: Path, format: str, scrubbed: bool = False) -> None:
    """`output` appears whole or not at all."""
    check_output(output, capture.path)
    with tempfile.TemporaryDirectory() as scratch, replacing(output) as file:
        if scrubbed:
            scrub(capture, Path(scratch, "scrubbed"))
            capture = CaptureFile(Path(scratch, "scrubbed"))
        FORMATS[format](capture, file)
