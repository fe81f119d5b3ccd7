"""Raw JSON Lines in and out: a header, then one object for each call, with its bytes in hex."""

import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ckptscope.errors import Error
from ckptscope.files import CAPTURE, check_output
from ckptscope.tracer.capture import writer
from ckptscope.tracer.capture.jsonl_records import BadRecord, from_record, to_record
from ckptscope.tracer.capture.lines import read_lines
from ckptscope.tracer.capture.meta import checked_meta
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Record
from ckptscope.tracer.capture.sorter import Sorter

FORMATS = (1, 2)  # the header's "format", which is the capture's; a header without one has 1
_MAX_TEXT = 8 << 20  # as JSON: of the headers together, and of the distinct paths together
_MAX_VALUES = 500_000  # on one line: a parsed value costs far more memory than its text


class Imported(NamedTuple):
    calls: int
    ignored_keys: list[str]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise BadRecord("has the same key twice")
    return found


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise BadRecord(f"has the number {text:.20}, which JSON does not allow")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)


def _parse(text: str) -> dict[str, Any]:
    if text.startswith("["):
        raise BadRecord("begins a JSON array, not an object (`jq -c '.[]'` converts one)")
    if len(text) > _MAX_VALUES and text.count(",") > _MAX_VALUES:
        raise BadRecord(f"has more than {_MAX_VALUES} values")
    try:
        line = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRecord(f"is not JSON ({error.msg}: column {error.colno})") from None
    except (ValueError, RecursionError):
        raise BadRecord("is nested too deeply, or has a number that is too long") from None
    if not isinstance(line, dict):
        raise BadRecord("is not a JSON object")
    return line


class _Reading:
    def __init__(self, sorter: Sorter) -> None:
        self.sorter = sorter
        self.meta: dict[str, Any] | None = None
        self.ignored: set[str] = set()
        self.calls = 0
        self._paths: set[str] = set()
        self._path_text = self._header_text = 0

    def take(self, line: dict[str, Any]) -> None:
        if line.get("call") == "header":
            self._header(line)
            return
        record = to_record(line, self.ignored)
        if record.path not in self._paths:
            self._paths.add(record.path)
            self._path_text += len(json.dumps(record.path)) + 2
            if self._path_text > _MAX_TEXT:
                raise BadRecord(f"takes the distinct paths past {_MAX_TEXT >> 20} MiB")
        self.sorter.add(record)
        self.calls += 1

    def _header(self, line: dict[str, Any]) -> None:
        del line["call"]
        if (version := line.pop("format", 1)) not in FORMATS:
            raise BadRecord(f"has format {version!r:.20}, and this ckptscope reads 1 and 2")
        line = {key: value for key, value in line.items() if value is not None}
        if wrong := sorted(line.keys() - checked_meta(line).keys()):
            raise BadRecord(f'has the wrong kind of value for "{wrong[0]}"')
        self._header_text += len(json.dumps(line))
        if self._header_text > _MAX_TEXT:
            raise BadRecord(f"takes the header past {_MAX_TEXT >> 20} MiB")
        self.meta = self.meta or {}
        if "driver" in line and self.meta.get("driver", line["driver"]) != line["driver"]:
            raise BadRecord("names another driver than the header before it")
        self.meta |= line


def import_jsonl(source: Path, output: Path) -> Imported:
    """Make a capture of `source`. On any error `output` stays as it was."""
    check_output(output, source, kind=CAPTURE)
    with tempfile.TemporaryFile() as scratch:
        reading = _Reading(Sorter(scratch))
        for number, text in read_lines(source):
            try:
                reading.take(_parse(text))
            except BadRecord as problem:
                raise Error(
                    f"Cannot import {source}: line {number} {problem}. "
                    "Nothing was written. Correct or remove that line."
                ) from None
        if reading.meta is None and not reading.calls:
            raise Error(f"Cannot import {source}: it is empty. Give a JSON Lines recording.")
        with writer.create(output, reading.meta or {}) as capture:
            for record in reading.sorter.ordered():
                capture.add(record)
    return Imported(reading.calls, sorted(reading.ignored))


def export_jsonl(capture: CaptureFile, records: Iterable[Record] | None = None) -> Iterator[str]:
    """Lines, each with its newline, from which `import_jsonl` makes the same capture.

    `records` are those to write, if not all of them.
    """
    encode = json.JSONEncoder(separators=(",", ":")).encode
    meta = dict(capture.meta)
    if capture.damage:  # or the copy would pass for whole
        meta |= {"clean": False, "ended": f"it comes from a file that {capture.damage}"}
    described = {k: v for k, v in meta.items() if k not in ("call", "format")}
    yield encode({"call": "header", "format": capture.version, **described}) + "\n"
    for record in capture.records() if records is None else records:
        yield encode(from_record(record)) + "\n"
