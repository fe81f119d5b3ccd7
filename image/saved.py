"""A saved image: one page of header, then the image, with a hole for each page of zeros.

Version 2 adds a table of the direct path's ranges behind the image.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

from ckptscope.errors import Error, UsageError
from ckptscope.files import IMAGE, is_stream, replacing
from ckptscope.image.base import Advance, Allocation, ImageSource
from ckptscope.image.bounds import PAGE, SOURCES, Bounds
from ckptscope.text import MIB

MAGIC = b"CKPTIMAG"
VERSION = 2
HEADER = struct.Struct("<8sI4xQQ16s")  # magic, version, address, length, source of the bounds
_TABLE_HEADER = struct.Struct("<QQ")  # follows it: the staging buffer's length, and the ranges
_RANGE = struct.Struct("<QQQ")  # offset, length, GPU address
_CHUNK = 2 * MIB


class SavedImage(ImageSource):
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise Error(f"Cannot read {path}: it is missing, or no regular file. Check the name.")
        self._fd = os.open(path, os.O_RDONLY)
        try:
            version, self.bounds = self._read_header()
            self.staging_bytes = self.bounds.length
            self.confirm()
            if version > 1:
                self._read_table()
        except BaseException:
            self.close()
            raise

    def _read_header(self) -> tuple[int, Bounds]:
        header = os.pread(self._fd, HEADER.size, 0).ljust(HEADER.size, b"\0")
        magic, version, address, length, padded = HEADER.unpack(header)
        source = padded.rstrip(b"\0").decode("latin-1")
        if magic == MAGIC and version > VERSION:
            raise Error(f"{self.path} has image format {version}. Upgrade ckptscope.")
        if magic != MAGIC or source not in SOURCES or not length:
            raise Error(f"{self.path} is not a saved image. `ckptscope image save` makes one.")
        return version, Bounds(address, length, source)

    def _read_table(self) -> None:
        header = os.pread(self._fd, _TABLE_HEADER.size, HEADER.size)
        self.staging_bytes, count = _TABLE_HEADER.unpack(header)
        start, length = PAGE + self.bounds.length, count * _RANGE.size
        if os.fstat(self._fd).st_size < start + length:
            raise self._cut_short()
        self.allocations = [
            Allocation(offset, amount, "direct", 0, gpu_address)
            for offset, amount, gpu_address in _RANGE.iter_unpack(os.pread(self._fd, length, start))
        ]
        ends = [self.staging_bytes, *(each.offset + each.length for each in self.allocations)]
        if max(ends) > self.bounds.length:
            raise Error(f"{self.path} is damaged. Copy it again, or save the image again.")

    def close(self) -> None:
        os.close(self._fd)

    def _cut_short(self) -> Error:
        return Error(f"{self.path} is cut short. Copy it again, or save the image again.")

    def read_into(self, into: memoryview, offset: int) -> None:
        if os.preadv(self._fd, [into], PAGE + offset) != len(into):
            raise self._cut_short()

    def confirm(self) -> None:
        if os.fstat(self._fd).st_size < PAGE + self.bounds.length:
            raise self._cut_short()


def _runs_of_data(chunk: bytearray, length: int) -> Iterator[tuple[int, int]]:
    zeros, start = bytes(PAGE), None
    for at in range(0, length, PAGE):
        if not chunk.startswith(zeros, at):
            start = at if start is None else start
        elif start is not None:
            yield start, at
            start = None
    if start is not None:
        yield start, length


def save(image: ImageSource, path: Path, advance: Advance = lambda _: None) -> int:
    """Write the file, and return how many bytes of the image had to be stored."""
    if is_stream(path) and not path.is_dir():
        raise UsageError(f"{path} is not a regular file, so it cannot have holes. Name one.")
    address, length, source = image.bounds
    chunk, stored = bytearray(_CHUNK), 0
    view = memoryview(chunk)
    with replacing(path, IMAGE) as file:
        file.write(HEADER.pack(MAGIC, VERSION, address, length, source.encode()))
        file.write(_TABLE_HEADER.pack(image.staging_bytes, len(image.allocations)))
        for offset in range(0, length, _CHUNK):
            step = min(_CHUNK, length - offset)
            image.read_into(view[:step], offset)
            view[step:] = bytes(_CHUNK - step)
            for start, end in _runs_of_data(chunk, step):
                file.seek(PAGE + offset + start)
                stored += file.write(view[start:end])
            advance(step)
        file.truncate(PAGE + length)
        file.seek(PAGE + length)
        for each in image.allocations:
            file.write(_RANGE.pack(each.offset, each.length, each.gpu_address))
        image.confirm()
    return stored
