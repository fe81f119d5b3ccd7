"""Write a capture file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ckptscope.files import CAPTURE, replacing
from ckptscope.tracer.capture import frames
from ckptscope.tracer.capture.records import ROW, Record, Rows, pack_parts

# Blocks start small, so that even a short capture keeps most of its calls if it is cut.
_FIRST_BLOCK, _LARGEST_BLOCK = 64, 8192
BLOCK_BYTES = 4 << 20


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._paths = {"": 0}
        self._new_paths: list[str] = []
        self._rows: list[tuple[Any, ...]] = []
        self._parts = bytearray()
        self.block_rows = _FIRST_BLOCK
        self.count = 0
        frames.write_start(file, frames.VERSION)

    def describe(self, meta: Mapping[str, Any]) -> None:
        """Add keys to the capture's description, or replace earlier ones."""
        frames.write_frame(self._file, frames.META, json.dumps(meta).encode())

    def path_index(self, path: str) -> int:
        if path not in self._paths:
            self._paths[path] = len(self._paths)
            self._new_paths.append(path)
        return self._paths[path]

    def add(self, r: Record) -> None:
        parts = pack_parts(r.parts)
        who = (len(parts), r.kind, r.flags, r.pid, r.tid, r.start_ns, r.end_ns)
        call = (r.ret, r.errno, r.fd, self.path_index(r.path), r.request)
        memory = (r.addr, r.length, r.offset, r.prot, r.map_flags)
        self._rows.append((*who, *call, *memory, r.head()))
        self._parts += parts
        if len(self._rows) >= self.block_rows or len(self._parts) >= BLOCK_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            self.add_block(np.array(self._rows, ROW), bytes(self._parts))
            self._rows.clear()
            self._parts.clear()

    def add_block(self, rows: Rows, parts: bytes) -> None:
        """Rows whose `path` came from `path_index`, and their parts end to end."""
        if self._new_paths:
            frames.write_frame(self._file, frames.PATHS, json.dumps(self._new_paths).encode())
            self._new_paths.clear()
        frames.write_frame(self._file, frames.ROWS, rows.tobytes())
        frames.write_frame(self._file, frames.PARTS, parts)
        self.count += len(rows)
        self.block_rows = min(max(_FIRST_BLOCK, self.count // 4), _LARGEST_BLOCK)


@contextmanager
def into(file: BinaryIO, meta: Mapping[str, Any]) -> Iterator[Writer]:
    """Write a capture to an open file."""
    writer = Writer(file)
    writer.describe(meta)
    yield writer
    writer.flush()
    frames.write_frame(file, frames.END, b"")


@contextmanager
def create(path: Path, meta: Mapping[str, Any]) -> Iterator[Writer]:
    """Write a new capture, which replaces `path` only once it is whole."""
    with replacing(path, CAPTURE) as file, into(file, meta) as writer:
        yield writer
