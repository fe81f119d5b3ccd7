"""What a capture holds: a fixed row for each call, and tagged runs of raw bytes behind it.

`shims/base/layout.h` has the same definitions for C; a test keeps the two in step.
"""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from typing import Any

import numpy as np
import numpy.typing as npt

from ckptscope.errors import Error


class CaptureError(Error):
    """A file is no capture, or cannot be read as one."""


class Kind(IntEnum):
    IOCTL = 1
    MMAP = 2
    MUNMAP = 3
    READ = 4
    WRITE = 5
    COPY = 6  # addr: in the staging buffer; offset: the other side's address; ret: threads used
    PHASE = 7  # timed by a client, in imported captures. path: name; ret: result; request: state
    # Of the direct path. request: a `Step`; length: GPU bytes; offset: bytes over the link;
    # addr: bytes skipped as zeros; ret: threads used, or -1 if it failed
    STEP = 8


class Step(IntEnum):
    DIGEST = 1
    TRANSFER = 3  # a slice of it, with its page faults and its packing
    UNMAP = 4
    MAP = 5  # what was left of mapping and zeroing once the transfer had ended
    VERIFY = 7
    # Of memory that is shared with other processes.
    UNSHARE = 9  # recalling exports from their importers, and giving up imports
    EXPORT = 10
    IMPORT = 11
    STORE = 12  # a store's work beside transfers: finding chunks, syncing, the staging buffer


class Flag(IntFlag):
    UNFINISHED = 1  # the call had not returned when the recording ended
    ASSUMED_ARG = 2  # the length came from a table, and a margin was read beyond it
    ASSUMED_PARAMS = 4
    UNREADABLE = 8  # a pointer or a length was bad, so some bytes are missing
    STAGING = 16  # the map or unmap of the staging buffer
    ACCELERATED = 32  # done by the shim in the driver's place
    REUSED = 64  # the staging buffer was already faulted in
    TO_STAGING = 128  # a copy's direction
    STORE = 256  # a step whose chunks come from a store, or go to one


class Tag(IntEnum):
    ARG_IN = 1
    ARG_OUT = 2
    PARAMS_IN = 3
    PARAMS_OUT = 4
    DATA = 5
    # The upper 24 bits of these two hold the offset of the pointer within the parameters.
    POINTED_IN = 6
    POINTED_OUT = 7
    STACK = 8  # registers and words of the stack, as tracer/sites.py reads them
    CALLERS = 9  # the same once it is unwound: return addresses, innermost first


ROW = np.dtype(
    [
        ("size", "<u4"),  # bytes of parts that belong to this row
        ("kind", "<u2"),
        ("flags", "<u2"),
        ("pid", "<u4"),
        ("tid", "<u4"),
        ("start_ns", "<u8"),
        ("end_ns", "<u8"),
        ("ret", "<i8"),
        ("errno", "<i4"),
        ("fd", "<i4"),
        ("path", "<u4"),  # index into the capture's paths; 0 is the empty one
        ("request", "<u4"),
        ("addr", "<u8"),
        ("length", "<u8"),
        ("offset", "<u8"),
        ("prot", "<u4"),
        ("map_flags", "<u4"),
        # The first words of the data, or of the argument after the call. They hold the control,
        # the class or the pipe command, so counting calls never has to unpack the parts.
        ("head", "<u4", (4,)),
    ]
)
RECORD_FIELDS = [name for name in ROW.names or () if name not in ("size", "head")]
Rows = npt.NDArray[np.void]
HEAD = struct.Struct("<4I")
PART = struct.Struct("<II")  # tag and length; then the bytes, padded to a multiple of 8


@dataclass(slots=True)
class Record:
    """One row with its path and its parts: the same fields as `ROW`, in its order."""

    kind: int
    flags: int = 0
    pid: int = 0
    tid: int = 0
    start_ns: int = 0
    end_ns: int = 0
    ret: int = 0
    errno: int = 0
    fd: int = -1
    path: str = ""
    request: int = 0
    addr: int = 0
    length: int = 0
    offset: int = 0
    prot: int = 0
    map_flags: int = 0
    parts: dict[int, bytes] = field(default_factory=dict)

    def head(self) -> tuple[int, ...]:
        get = self.parts.get
        first = get(Tag.ARG_OUT) or get(Tag.ARG_IN) or get(Tag.DATA) or b""
        return HEAD.unpack(first[: HEAD.size].ljust(HEAD.size, b"\0"))


def pack_parts(parts: Mapping[int, bytes]) -> bytes:
    return b"".join(
        PART.pack(tag, len(data)) + data + bytes(-len(data) % 8) for tag, data in parts.items()
    )


def unpack_parts(packed: bytes) -> dict[int, bytes]:
    """Tag 0 is padding: room that was reserved for bytes that never came."""
    parts = {}
    position = 0
    while position + PART.size <= len(packed):
        tag, length = PART.unpack_from(packed, position)
        position += PART.size
        if tag:
            parts[tag] = packed[position : position + length]
        position += length + -length % 8
    return parts


def record_of(row: np.void, path: str, packed_parts: bytes) -> Record:
    fields: list[Any] = list(row.item())[1:-1]
    fields[RECORD_FIELDS.index("path")] = path
    fields.append(unpack_parts(packed_parts))
    return Record(*fields)


def join_rows(blocks: Iterable[Rows]) -> Rows:
    """One array, grown in place so that a large capture is never held twice."""
    joined = bytearray()
    for block in blocks:
        joined += block.tobytes()
    return np.frombuffer(joined, ROW)
