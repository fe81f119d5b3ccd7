"""Where the image lies in a checkpointed process.

The shim saw it being mapped. Without the shim, /proc/PID/maps gives only an estimate: neighbouring
anonymous mappings merge, and the program's own may be larger. But the driver has to remember the
address and the length for its `munmap`, and finding that pair in its memory settles both.
"""

import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import channel
from ckptscope.errors import Error
from ckptscope.image.memory import ProcessMemory
from ckptscope.text import MIB

PAGE = 4096
SOURCES = {
    "shim": "exact, from the shim",
    "driver": "exact, from the driver's own note of them",
    "estimate": "an estimate: the largest anonymous mapping, which may have merged with others",
}

_SMALLEST = 2 * MIB  # a context alone takes hundreds
_ARENA = 64 * MIB  # malloc's heaps for threads are no larger
_SEARCH_BUDGET = 1024 * MIB
_NEAR_WORDS = 4
_NEAR = _NEAR_WORDS * 8


class Bounds(NamedTuple):
    address: int
    length: int
    source: str  # a key of SOURCES

    @property
    def exact(self) -> bool:
        return self.source != "estimate"


class _Area(NamedTuple):
    start: int
    end: int
    path: str
    filled: int  # bytes in memory or in swap
    advised: bool  # about huge pages, which the driver never does


def _writable_areas(pid: int) -> Iterator[_Area]:
    for entry in re.split(r"\n(?=[0-9a-f]+-)", procfs.read(f"/proc/{pid}/smaps")):
        first, _, details = entry.partition("\n")
        if len(fields := first.split(None, 5)) >= 5 and fields[1] == "rw-p":
            start, end = (int(address, 16) for address in fields[0].split("-"))
            kib = sum(map(int, re.findall(r"^(?:Rss|Swap): +(\d+)", details, re.MULTILINE)))
            advised = bool(re.search(r"VmFlags:.* (hg|nh)\b", details))
            yield _Area(start, end, "".join(fields[5:]), kib << 10, advised)


def _pieces(memory: ProcessMemory, areas: Sequence[_Area]) -> Iterator[bytearray]:
    """Where the driver may keep a note: its own variables, and the heaps."""
    budget = _SEARCH_BUDGET
    for area in sorted(areas, key=lambda area: area.end - area.start):
        small = not area.path and area.end - area.start <= _ARENA
        if area.filled and (small or area.path == "[heap]" or "libcuda" in area.path):
            for at in range(area.start, min(area.end, area.start + budget), MIB):
                yield memory.read(at, min(MIB + 2 * _NEAR, area.end - at))
                budget -= MIB


def _pairs(data: bytearray, pointers: Sequence[re.Pattern[bytes]]) -> Iterator[tuple[int, int]]:
    """Each page-aligned pointer with each word near it."""
    for match in (match for pattern in pointers for match in pattern.finditer(data)):
        if (at := match.end() - 8) % 8 == 0:
            (address,) = struct.unpack_from("<Q", data, at)
            for (word,) in struct.iter_unpack("<Q", data[max(at - _NEAR, 0) : at + 8 + _NEAR]):
                yield address, word


def _noted(
    memory: ProcessMemory, areas: Sequence[_Area], candidates: Sequence[_Area]
) -> set[Bounds]:
    tops = {(address >> 40) for area in candidates for address in (area.start, area.end)}
    aligned = b"\0[" + re.escape(bytes(range(0, 256, 16))) + b"]..."
    escaped = (re.escape(top.to_bytes(3, "little")) for top in tops)
    pointers = [re.compile(b"%b(?<=%b%b)" % (top, aligned, top), re.DOTALL) for top in escaped]
    whole, partial = set(), set()
    for data in _pieces(memory, areas):
        for address, length in _pairs(data, pointers):
            if length < _SMALLEST or length % PAGE == 0:  # the driver's length is no multiple
                continue
            end = address + length + -length % PAGE
            for area in candidates:
                if area.start <= address and end <= area.end and length <= area.filled:
                    if (address, end) == (area.start, area.end):
                        whole.add(Bounds(address, length, "driver"))
                    elif address == area.start or end == area.end:
                        partial.add((area.start, Bounds(address, length, "driver")))
    # A note of some part of a mapping says nothing against a note of all of it.
    return whole | {part for start, part in partial if all(b.address != start for b in whole)}


def from_shim(pid: int) -> Bounds | None:
    status = channel.ask_by(Client(pid)) if channel.is_loaded(pid) else None
    if status and status.staging_bytes:
        return Bounds(status.staging_address, status.staging_bytes, "shim")
    return None


def locate(pid: int, memory: ProcessMemory) -> Bounds:
    """Of a process that is checkpointed."""
    if exact := from_shim(pid):
        return exact
    areas = list(_writable_areas(pid))
    candidates = [a for a in areas if not a.path and a.filled >= _SMALLEST and not a.advised]
    if not candidates:
        raise Error(
            f"Process {pid} has no anonymous mapping that could be its image. "
            "This driver may keep the image elsewhere; `ckptscope watch` shows what it does."
        )
    if len(noted := _noted(memory, areas, candidates)) == 1:
        return noted.pop()
    largest = max(candidates, key=lambda area: area.filled)
    return Bounds(largest.start, largest.end - largest.start, "estimate")
