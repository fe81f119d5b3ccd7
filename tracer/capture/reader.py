"""Read a capture file, whole or cut short, a block at a time."""

import json
import os
import shlex
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ckptscope.tracer.capture import frames
from ckptscope.tracer.capture.meta import Meta, checked_meta
from ckptscope.tracer.capture.records import (
    RECORD_FIELDS,
    ROW,
    CaptureError,
    Record,
    Rows,
    join_rows,
    unpack_parts,
)

_PATH_FIELD = RECORD_FIELDS.index("path")
_MAX_DESCRIPTION = 32 << 20
_MAX_TIME = 1 << 62


@dataclass
class Block:
    rows: Rows
    parts: bytes
    paths: list[str]

    def records(self, indices: Any = slice(None)) -> Iterator[Record]:
        """All the rows with their bytes, or those that a mask or a list of indices picks."""
        ends = np.cumsum(self.rows["size"], dtype=np.int64)[indices].tolist()
        rows = self.rows[indices]
        sizes = rows["size"].tolist()
        for row, size, end in zip(rows[RECORD_FIELDS].tolist(), sizes, ends, strict=True):
            fields = list(row)
            fields[_PATH_FIELD] = self.paths[fields[_PATH_FIELD]]
            fields.append(unpack_parts(self.parts[end - size : end]))
            yield Record(*fields)


class CaptureFile:
    """Opening reads the description only. Calls are in order of their start."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.meta: Meta = {}
        self.paths = [""]
        self.damage: str | None = None
        if not self.path.is_file():
            raise CaptureError(f"Cannot read {self.path}: {_why_no_file(self.path)}")
        try:
            with self.path.open("rb") as file:
                self.version = frames.check_start(file, str(self.path))
        except OSError as error:
            private = " A capture is private: ask its owner for a copy, or read it as that user."
            remedy = private if isinstance(error, PermissionError) else ""
            raise CaptureError(f"Cannot read {self.path}: {error.strerror}.{remedy}") from None
        self._read_description()

    def _frames(self, wanted: Container[bytes]) -> Iterator[tuple[bytes, bytes]]:
        try:
            with self.path.open("rb") as file:
                yield from frames.read_frames(file, wanted)
        except frames.BrokenFrame as damage:
            self.damage = str(damage)

    def _read_description(self) -> None:
        budget = _MAX_DESCRIPTION
        for tag, body in self._frames((frames.META, frames.PATHS)):
            budget -= len(body)
            try:
                value = json.loads(body) if budget >= 0 else None
            except (ValueError, RecursionError):
                value = None
            if tag == frames.META and isinstance(value, dict):
                self.meta.update(checked_meta(value))
            elif tag == frames.PATHS and isinstance(value, list):
                self.paths += map(str, value)
            else:
                self.damage = "is damaged"
                return

    def _checked_rows(self, body: bytes) -> Rows | None:
        if len(body) % ROW.itemsize == 0:
            rows = np.frombuffer(body, ROW)
            timely = (rows["start_ns"] <= rows["end_ns"]) & (rows["end_ns"] < _MAX_TIME)
            if np.all(timely & (rows["path"] < len(self.paths))):
                return rows
        self.damage = "is damaged"
        return None

    def row_blocks(self) -> Iterator[Rows]:
        """Rows without their bytes: much quicker than `blocks`."""
        for _, body in self._frames((frames.ROWS,)):
            rows = self._checked_rows(body)
            if rows is None:
                return
            yield rows

    def rows(self) -> Rows:
        return join_rows(self.row_blocks())

    def blocks(self) -> Iterator[Block]:
        rows = None
        for tag, body in self._frames((frames.ROWS, frames.PARTS)):
            if tag == frames.ROWS and rows is None:
                if (rows := self._checked_rows(body)) is None:
                    return
            elif tag == frames.PARTS and rows is not None and rows["size"].sum() == len(body):
                yield Block(rows, body, self.paths)
                rows = None
            else:
                self.damage = "is damaged"
                break
        if rows is not None:  # the calls are known even though their bytes are lost
            yield Block(rows, b"", self.paths)

    def records(self) -> Iterator[Record]:
        for block in self.blocks():
            yield from block.records()

    @property
    def warnings(self) -> list[str]:
        """What is missing from the capture. Damage inside a block shows once it has been read."""
        found = []
        if self.damage:
            found.append(f"{self.path.name} {self.damage}: only the calls before that are shown.")
        if dropped := self.meta.get("dropped"):
            found.append(
                f"{dropped} calls were dropped while recording: the disk was full, "
                "or a file size limit was reached."
            )
        if self.meta.get("clean") is False:
            found.append(f"The recording was cut short: {self.meta.get('ended', 'unknown why')}.")
        return found


def _why_no_file(path: Path) -> str:
    if path.is_dir():
        return (
            "it is a folder. If an interrupted recording left it, "
            f"run `ckptscope import {shlex.quote(str(path))} -o CAPTURE`."
        )
    if path.exists():
        return "it is not a regular file. Save the capture to one first."
    return "there is no such file. Check the name."
