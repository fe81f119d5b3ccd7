"""The GPU memory that the direct path has taken away, read by its GPU addresses.

The shim describes it in a table, which `shims/base/layout.h` defines. Each 2 MiB chunk is zeros,
raw or packed, and lies in the process's memory or in a store. An edit does not touch a chunk: the
shim keeps it as a patch, which it applies once a restore has checked the chunks' digests.
"""

import bisect
import ctypes
import struct
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.shim import channel, orders, preload
from ckptscope.checkpoint.shim.status import ShimStatus
from ckptscope.errors import Error
from ckptscope.image.memory import ProcessMemory
from ckptscope.store import formats
from ckptscope.store.folder import Folder
from ckptscope.text import MIB, size

CHUNK = 2 * MIB
VERSION = 1
TABLE = struct.Struct("<IIQQQ")  # version, regions, base of the places, patches, their length
REGION = struct.Struct("<QQQ")
CHUNK_ENTRY = struct.Struct("<32sQII")
PATCH = struct.Struct("<QQ")  # GPU address and length; its bytes follow, padded to 8
_ZEROS, _RAW, _PACKED = 1, 2, 3
_LONGEST_PATCH = 896  # one message takes 900
_PATCH_ROOM = MIB
_CACHED_CHUNKS = 8


class _Region(NamedTuple):
    gpu_address: int
    length: int
    chunks: int  # the address of its chunks' entries


class _Chunk(NamedTuple):
    digest: bytes
    place: int
    length: int
    encoding: int


@cache
def _unpacker() -> Callable[..., int]:
    unpack = ctypes.CDLL(str(preload.library())).ckptscope_unpack
    unpack.argtypes = ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t
    return unpack


def _room_of(patch_length: int) -> int:
    return PATCH.size + patch_length + -patch_length % 8


class Away:
    """What is away from one process. Reads and writes return False if it has gone back."""

    def __init__(self, pid: int, memory: ProcessMemory, shim: ShimStatus | None) -> None:
        self._pid, self._memory = pid, memory
        self._places = 0
        self._regions: list[_Region] = []
        self._patches: list[tuple[int, bytes]] = []
        self._decoded = lru_cache(_CACHED_CHUNKS)(self._decode)
        if shim and shim.direct.away:
            self._read_table(shim)

    def _unreadable(self) -> Error:
        return Error(
            f"Cannot read the memory that the direct path has moved for process {self._pid}. It "
            "was restored meanwhile, or its shim is newer than this ckptscope."
        )

    def _read(self, address: int, length: int) -> bytearray:
        if length > 1 << 30 or len(data := self._memory.read(address, length)) != length:
            raise self._unreadable()
        return data

    def _read_table(self, shim: ShimStatus) -> None:
        table = shim.direct.table_address
        version, count, self._places, *patches = TABLE.unpack(self._read(table, TABLE.size))
        if version != VERSION:
            raise self._unreadable()
        entries = self._read(table + TABLE.size, count * REGION.size)
        self._regions = sorted(map(_Region._make, REGION.iter_unpack(entries)))
        self._store = Folder(f"/proc/{self._pid}/root{shim.store.folder}")
        log, at, self._patches = self._read(*patches), 0, []
        while at + PATCH.size <= len(log):
            address, length = PATCH.unpack_from(log, at)
            self._patches.append((address, bytes(log[at + PATCH.size :][:length])))
            at += _room_of(length)

    def refresh(self, shim: ShimStatus | None) -> bool:
        """Learn of edits that others have made. Return whether the same memory is still away."""
        if not (before := self._regions):
            return True
        if not (shim and shim.direct.away):
            return False
        places = self._places
        self._read_table(shim)
        return (self._regions, self._places) == (before, places)

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """The GPU address and the length of each run of neighbouring regions, in order."""
        merged: list[tuple[int, int]] = []
        for address, length, _ in self._regions:
            if merged and sum(merged[-1]) == address:
                merged[-1] = merged[-1][0], merged[-1][1] + length
            else:
                merged.append((address, length))
        return merged

    def _pieces(self, address: int, length: int, longest: int) -> Iterator[tuple[int, slice]]:
        """Split a range at the chunks' ends: each piece's address, and its place in the range."""
        done = 0
        while done < length:
            step = min(length - done, CHUNK - (address + done) % CHUNK, longest)
            yield address + done, slice(done, done + step)
            done += step

    def _chunk_at(self, address: int) -> _Chunk | None:
        index = bisect.bisect_right(self._regions, address, key=lambda each: each.gpu_address) - 1
        region = self._regions[index]
        number = (address - region.gpu_address) // CHUNK
        entry = self._memory.read(region.chunks + number * CHUNK_ENTRY.size, CHUNK_ENTRY.size)
        return _Chunk._make(CHUNK_ENTRY.unpack(entry)) if entry else None

    def _kept_bytes(self, chunk: _Chunk) -> bytes:
        if self._places:
            return bytes(self._read(self._places + chunk.place, chunk.length))

        stored = formats.Chunk(chunk.digest, chunk.length, chunk.encoding)
        return bytes(self._store.check_chunk(stored)[: chunk.length])

    def _decode(self, chunk: _Chunk) -> memoryview:
        kept = self._kept_bytes(chunk)
        if chunk.encoding == _RAW and len(kept) == CHUNK:
            return memoryview(kept)
        unpacked = ctypes.create_string_buffer(CHUNK)
        if chunk.encoding != _PACKED or not _unpacker()(unpacked, kept, len(kept)):
            raise self._unreadable()
        return memoryview(unpacked).cast("B")

    def _read_piece(self, into: memoryview, address: int) -> bool:
        chunk, skipped = self._chunk_at(address), address % CHUNK
        if chunk is None or chunk.encoding not in (_ZEROS, _RAW, _PACKED):
            return False
        if chunk.encoding == _RAW and self._places:
            return self._memory.read_into(into, self._places + chunk.place + skipped)
        is_zeros = chunk.encoding == _ZEROS
        into[:] = bytes(len(into)) if is_zeros else self._decoded(chunk)[skipped:][: len(into)]
        return True

    def read_into(self, into: memoryview, address: int) -> bool:
        """Fill the buffer from within one of the `ranges`. Several threads may read at once."""
        pieces = self._pieces(address, len(into), CHUNK)
        if not all(self._read_piece(into[place], at) for at, place in pieces):
            return False
        for at, data in self._patches:
            first, last = max(at, address), min(at + len(data), address + len(into))
            if first < last:
                into[first - address : last - address] = data[first - at : last - at]
        return True

    def write(self, address: int, data: bytes) -> bool:
        """Have the shim put these bytes on the GPU at the restore."""
        patches = [
            (at, data[part]) for at, part in self._pieces(address, len(data), _LONGEST_PATCH)
        ]
        if sum(_room_of(len(patch)) for _, patch in self._patches + patches) > _PATCH_ROOM:
            raise Refused(
                f"The direct path takes about {size(_PATCH_ROOM)} of edits before a restore. "
                f"Nothing was changed. Resume process {self._pid}, suspend it, and edit the rest."
            )
        for at, patch in patches:
            try:
                if not channel.ask(self._pid, orders.patch(at, patch)):
                    return False
            except channel.OrderFailed:
                return False
            self._patches.append((at, patch))
        return True
