"""The container of a capture file: a magic, a version, then checksummed, compressed frames."""

import os
import struct
import zlib
from collections.abc import Container, Iterator
from typing import BinaryIO

from ckptscope.tracer.capture.records import CaptureError

MAGIC = b"CKPTSCOP"
# Format 2 adds the rows of the direct path.
OLDEST, VERSION = 1, 2
MAX_FRAME = 32 << 20  # packed or unpacked: bounds the memory that any file can make us use

META, PATHS, ROWS, PARTS, END = b"META", b"PATH", b"ROWS", b"PART", b"END."

_START = struct.Struct("<8sI")
_FRAME = struct.Struct("<4sI")  # tag and packed length; zlib's own checksum covers the body


class BrokenFrame(Exception):
    """The frames end here; what came before is good. The message completes "The file ..."."""


def write_start(file: BinaryIO, version: int = OLDEST) -> None:
    file.write(_START.pack(MAGIC, version))


def write_frame(file: BinaryIO, tag: bytes, body: bytes) -> None:
    packed = zlib.compress(body, 1)
    if max(len(body), len(packed)) > MAX_FRAME:
        raise CaptureError(f"A capture's frame holds at most {MAX_FRAME >> 20} MiB.")
    file.write(_FRAME.pack(tag, len(packed)) + packed)


def check_start(file: BinaryIO, name: str) -> int:
    """Return the file's format."""
    start = file.read(_START.size)
    if len(start) < _START.size or not start.startswith(MAGIC):
        raise CaptureError(
            f"{name} is not a ckptscope capture. Record one with `ckptscope trace` or "
            "`ckptscope cycle -o`, or convert JSON Lines with `ckptscope import`."
        )
    version: int = _START.unpack(start)[1]
    if not OLDEST <= version <= VERSION:
        raise CaptureError(
            f"{name} has capture format {version}, and this ckptscope reads up to {VERSION}. "
            "Upgrade ckptscope."
        )
    return version


def _unpack(packed: bytes) -> bytes:
    inflater = zlib.decompressobj()
    try:
        body = inflater.decompress(packed, MAX_FRAME + 1)
    except zlib.error:
        raise BrokenFrame("is damaged") from None
    if not inflater.eof or len(body) > MAX_FRAME:
        raise BrokenFrame("is damaged")
    return body


def read_frames(file: BinaryIO, wanted: Container[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """The wanted frames, unpacked. Others, unknown ones too, are stepped over."""
    size = file.seek(0, os.SEEK_END)
    position = _START.size
    while True:
        file.seek(position)
        header = file.read(_FRAME.size)
        if len(header) < _FRAME.size:
            raise BrokenFrame("was cut short")
        tag, length = _FRAME.unpack(header)
        if length > MAX_FRAME or not tag.isupper():
            raise BrokenFrame("is damaged")
        position += _FRAME.size + length
        if position > size:
            raise BrokenFrame("was cut short")
        if tag == END:
            return
        if tag in wanted:
            yield tag, _unpack(file.read(length))
