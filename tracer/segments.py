"""Merge the files that the shim writes, one for each process, into a capture.

After a segment's header, each row is followed by its parts, and its `size` counts both. A row's
`kind` is stored last, so 0 means half written. Kinds from 100 on name paths, the command and
modules. Segments are merged by time, and their stacks are unwound.
"""

import json
import mmap
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from enum import IntEnum
from pathlib import Path

import numpy as np
import numpy.typing as npt

from ckptscope.files import CAPTURE, check_output
from ckptscope.tracer import host
from ckptscope.tracer.capture import writer
from ckptscope.tracer.capture.meta import Meta, TracedProcess, checked_meta
from ckptscope.tracer.capture.records import ROW, CaptureError, Rows, Tag, pack_parts, unpack_parts
from ckptscope.tracer.sites import ADDRESS, Sites

MAGIC = b"CKPTSEGM"
VERSION = 1
HEADER = struct.Struct("<8sIIQQQ")  # magic, version, pid, tail, reserved, dropped
META_FILE = "meta.json"
CLOCK_FILE = "clock"  # by how many nanoseconds the recorded clock is ahead of ours, if at all
TAG_BUILD_ID = 100

_SIZE_AND_KIND = struct.Struct("<IH")
_STACK_FIRST = Tag.STACK.to_bytes(4, "little")
_MAX_RECORD = 20 << 20
_TIMES = ("start_ns", "end_ns")
Offsets = npt.NDArray[np.int64]


class Description(IntEnum):
    """The kinds of row that describe the process, and are not calls."""

    PATH = 100
    COMMAND = 101
    MODULE = 102


def _clock_ahead_ns(folder: Path) -> int:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError, ValueError), open(os.open(folder / CLOCK_FILE, flags), "rb") as file:
        return max(-(1 << 62), min(int(file.read(24) or b""), 1 << 62))
    return 0


class Segment:
    """One process's log, which may still be growing."""

    def __init__(self, path: Path) -> None:
        """Raises ValueError if the shim got no further than creating the file."""
        self._file = os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
        with ExitStack() as on_failure:
            on_failure.enter_context(self._file)
            self._map = mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
            if len(self._map) < HEADER.size or self._map[: len(MAGIC)] != MAGIC:
                raise ValueError(path)
            _, version, pid, *_ = HEADER.unpack_from(self._map)
            if version != VERSION:
                raise CaptureError(f"{path} has segment format {version}. Upgrade ckptscope.")
            on_failure.pop_all()
        self.process: TracedProcess = {"pid": pid, "command": [], "modules": []}
        self.paths: dict[int, str] = {}
        self._position = HEADER.size
        self._half_written = 0
        self._ahead_ns = _clock_ahead_ns(path.parent)

    def close(self) -> None:
        self._file.close()

    @property
    def dropped(self) -> int:
        return int(HEADER.unpack_from(self._map)[-1]) + self._half_written

    def scan(self, growing: bool = False, most: int = 1 << 62) -> Offsets:
        """Where the calls lie that were appended since the last scan.

        While the log is `growing`, a half-written row is waited for. After that it is a drop.
        """
        self._map = data = mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
        calls, position, end = array("q"), self._position, len(data)
        unpack, row_size, first_description = (
            _SIZE_AND_KIND.unpack_from,
            ROW.itemsize,
            int(Description.PATH),
        )
        while position + row_size <= end and len(calls) < most:
            size, kind = unpack(data, position)
            if not row_size <= size <= _MAX_RECORD or position + size > end:
                break
            if 0 < kind < first_description:
                calls.append(position)
            elif kind:
                self._take_description(kind, position)
            elif growing:
                break
            else:
                self._half_written += 1
            position += size
        self._position = position
        return np.frombuffer(calls, np.int64)

    def _view(self, dtype: npt.DTypeLike, shift: int = 0) -> Rows:
        """An array whose element N is the value at byte N + shift."""
        count = len(self._map) - shift - np.dtype(dtype).itemsize + 1
        return np.ndarray((count,), dtype, self._map, shift, (1,))

    def rows(self, offsets: Offsets) -> Rows:
        rows = self._view(ROW)[offsets]
        rows["size"] -= ROW.itemsize
        for name in _TIMES if self._ahead_ns else ():
            rows[name] = np.maximum(rows[name].astype(np.int64) - self._ahead_ns, 0)
        return rows

    def column(self, name: str, offsets: Offsets) -> npt.NDArray[np.int64]:
        assert ROW.fields is not None
        dtype, shift = ROW.fields[name][:2]
        values = self._view(dtype, shift)[offsets].astype(np.int64) if len(offsets) else offsets
        return values - self._ahead_ns if name in _TIMES else values

    def parts(self, offset: int) -> bytes:
        size, _ = _SIZE_AND_KIND.unpack_from(self._map, offset)
        return self._map[offset + ROW.itemsize : offset + size]

    def _take_description(self, kind: int, offset: int) -> None:
        row = np.frombuffer(self._map[offset : offset + ROW.itemsize], ROW)[0]
        parts = unpack_parts(self.parts(offset))
        text = parts.get(Tag.DATA, b"").decode(errors="backslashreplace")
        if kind == Description.PATH:
            self.paths[int(row["path"])] = text
        elif kind == Description.COMMAND:
            self.process["command"] = text.removesuffix("\0").split("\0")
        elif kind == Description.MODULE:
            start, length, base = int(row["addr"]), int(row["length"]), int(row["offset"])
            build_id = parts.get(TAG_BUILD_ID, b"").hex()
            self.process["modules"].append(
                {
                    "path": text,
                    "base": base,
                    "start": start,
                    "end": start + length,
                    "build_id": build_id,
                }
            )


def segment_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.segment"))


def has_calls(folders: Sequence[Path]) -> bool:
    """Return whether any process has recorded a call into these folders."""
    for file in (file for folder in folders for file in segment_files(folder)):
        with suppress(ValueError), closing(Segment(file)) as segment:
            if len(segment.scan(most=1)):
                return True
    return False


def _in_order(
    segments: Sequence[Segment], offsets: Sequence[Offsets], since_ns: int, output: writer.Writer
) -> Iterator[tuple[Offsets, Offsets]]:
    """Each block's calls in order of their start: which segment, and where in it."""
    pairs = list(zip(segments, offsets, strict=True))
    starts = np.concatenate([segment.column("start_ns", at) for segment, at in pairs])
    order = np.argsort(starts, kind="stable")[np.count_nonzero(starts < since_ns) :]
    ends = np.cumsum(np.concatenate([segment.column("size", at) for segment, at in pairs])[order])
    owners = np.repeat(np.arange(len(pairs)), [len(at) for at in offsets])[order]
    places = np.concatenate(offsets)[order]
    first = 0
    while first < len(order):
        full = int(np.searchsorted(ends, ends[first] + writer.BLOCK_BYTES))
        last = min(first + output.block_rows, full)
        yield owners[first:last], places[first:last]
        first = last


def _unwound(sites: Sites, pid: int, packed: bytes) -> bytes:
    """Done now, while libcuda is at hand: the capture may be read on another machine."""
    parts = unpack_parts(packed)
    if callers := sites.unwind(pid, parts.get(Tag.STACK, b"")):
        del parts[Tag.STACK]
        parts[Tag.CALLERS] = b"".join(map(ADDRESS.pack, callers))
    return pack_parts(parts)


def _write_calls(
    segments: Sequence[Segment], offsets: Sequence[Offsets], since_ns: int, output: writer.Writer
) -> None:
    sites = Sites([segment.process for segment in segments])
    for owners, places in _in_order(segments, offsets, since_ns, output):
        rows = np.empty(len(owners), ROW)
        for index in np.unique(owners).tolist():
            segment, mine = segments[index], owners == index
            some = segment.rows(places[mine])
            ids, inverse = np.unique(some["path"], return_inverse=True)
            renumbered = [output.path_index(segment.paths.get(known, "")) for known in ids.tolist()]
            some["path"] = np.array(renumbered)[inverse]
            rows[mine] = some
        rows["end_ns"] = np.maximum(rows["end_ns"], rows["start_ns"])
        calls = zip(owners.tolist(), places.tolist(), strict=True)
        parts = [segments[owner].parts(at) for owner, at in calls]
        for index, packed in enumerate(parts):
            if packed.startswith(_STACK_FIRST):
                parts[index] = _unwound(sites, int(rows["pid"][index]), packed)
        rows["size"] = list(map(len, parts))
        output.add_block(rows, b"".join(parts))


def merge(folders: Sequence[Path], path: Path, meta: Meta, since_ns: int = 0) -> int:
    """Write the calls that began at `since_ns` or later, and return their number."""
    with ExitStack() as stack:
        segments = []
        for file in (file for folder in folders for file in segment_files(folder)):
            try:
                segments.append(stack.enter_context(closing(Segment(file))))
            except ValueError:
                meta = meta | {"clean": False, "ended": "a process had no disk space to record in"}
        offsets = [segment.scan() for segment in segments]
        meta = meta | {
            "processes": [segment.process for segment in segments],
            "dropped": sum(segment.dropped for segment in segments),
        }
        meta |= host.libcuda_of(meta["processes"])
        with writer.create(path, meta) as output:
            if segments:
                _write_calls(segments, offsets, since_ns, output)
        return output.count


def recover(folder: Path, output: Path) -> None:
    """Make a capture of the folder that is left when ckptscope itself is killed while recording."""
    if not segment_files(folder):
        raise CaptureError(f"{folder} is a folder with no recording in it. Name a file instead.")
    check_output(output, kind=CAPTURE)
    meta: Meta = {}
    with suppress(OSError, ValueError, TypeError):
        meta = checked_meta(dict(json.loads((folder / META_FILE).read_bytes())))
    merge(
        [folder], output, meta | {"clean": False, "ended": "ckptscope stopped before the program"}
    )
