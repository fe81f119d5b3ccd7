"""Fill the processes' large stretches of memory on many cores. CRIU reads each process's on one.

The dump stays whole. A save adds a table of those stretches, and a copy of each process's pages
without them. CRIU restores from that copy and pauses, and the stretches are written from outside.
"""

import ctypes
import mmap
import os
import struct
import threading
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ckptscope.snapshots.criu import fields as f
from ckptscope.snapshots.criu.wire import CriuImage, Message
from ckptscope.store import formats
from ckptscope.store.progress import Progress, in_parallel

PART = "bulk"
REST = "rest-"  # before the name of the image that such a part stands in for
_MAGIC = b"CKPTBULK"
_ROW = struct.Struct("<5Q")
_SHORTEST = 128 << 10  # of a stretch
_LEAST = 32 << 20  # of a process's stretches together
_LONGEST = 8 << 20  # one thread's share at a time, so that no two want the same page table
_STEP = 512 << 10  # stays in a core's cache
_PLAIN_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # and MAP_NORESERVE

_libc = ctypes.CDLL(None, use_errno=True)
_Range = tuple[int, int]


class Stretch(NamedTuple):
    pid: int  # as the process itself knows it
    pages: int  # the number of the image that has the bytes
    offset: int  # in that image
    address: int
    length: int


def _areas(folder: Path, process: Message) -> dict[_Range, Message]:
    path = folder / f"mm-{process.number(f.PID)}.img"
    areas = (
        CriuImage(path).messages[0].inners(f.AREAS) if path.exists() else []
    )  # or it is a zombie
    return {(area.number(f.AREA_START), area.number(f.AREA_END)): area for area in areas}


def _is_plain(area: Message) -> bool:
    return (
        area.number(f.AREA_STATUS) & ~f.HEAP == f.PLAIN_MEMORY
        and area.number(f.AREA_PROTECTION) == mmap.PROT_READ | mmap.PROT_WRITE
        and not area.number(f.AREA_FLAGS) & ~_PLAIN_FLAGS
    )


def _kernels_pages(folder: Path, process: Message) -> list[int]:
    """The kernel writes into each thread's rseq area during the restore, and that must stand."""
    cores = (
        CriuImage(folder / f"core-{tid}.img").messages[0] for tid in process.numbers(f.THREADS)
    )
    found = (core.inner(f.THREAD_CORE).inner(f.RSEQ).number(f.RSEQ_ADDRESS) for core in cores)
    return sorted(address - address % mmap.PAGESIZE for address in found)


def _without(ranges: Sequence[_Range], pages: Sequence[int]) -> Iterator[_Range]:
    for start, end in ranges:
        for page in (page for page in pages if start <= page < end):
            yield start, page
            start = page + mmap.PAGESIZE
        yield start, end


def _cut(start: int, end: int, allowed: Sequence[_Range]) -> Iterator[tuple[int, int, bool]]:
    """Yield the pieces of a run of pages, and whether each is ours to fill."""
    for low, high in allowed[max(bisect_right(allowed, (start, 0)) - 1, 0) :]:
        if low >= end:
            break
        if (high := min(high, end)) - (low := max(low, start)) >= _SHORTEST:
            if low > start:
                yield start, low, False
            yield low, high, True
            start = high
    if start < end:
        yield start, end, False


def _append(target: BinaryIO, source: BinaryIO, offset: int, length: int) -> None:
    for at in range(0, length, _LONGEST):
        target.write(os.pread(source.fileno(), min(_LONGEST, length - at), offset + at))


def _divide(folder: Path, pid: int, allowed: Sequence[_Range]) -> list[Stretch]:
    """Write the rest of one process's pages, if its stretches are worth it, and return those."""
    head, *runs = (pagemap := CriuImage(folder / f"pagemap-{pid}.img")).messages
    number, offset, stretches, rest = head.number(f.PAGES_ID), 0, [], []
    for run in runs:
        first = run.number(f.RUN_ADDRESS)
        length = (run.number(f.RUN_COUNT) or run.number(f.RUN_SHORT_COUNT)) * mmap.PAGESIZE
        for start, end, is_ours in _cut(first, first + length, allowed):
            if is_ours:
                stretches += [
                    Stretch(pid, number, offset + at - first, at, min(_LONGEST, end - at))
                    for at in range(start, end, _LONGEST)
                ]
            else:
                count = f.RUN_COUNT if run.number(f.RUN_COUNT) else f.RUN_SHORT_COUNT
                shorter = run.changed({f.RUN_ADDRESS: start, count: (end - start) // mmap.PAGESIZE})
                rest.append((shorter, offset + start - first, end - start))
        offset += length
    pages = folder / f"pages-{number}.img"
    is_understood = offset == pages.stat().st_size and all(
        run.number(f.RUN_FLAGS) & f.RUN_PRESENT for run in runs
    )
    if not is_understood or sum(each.length for each in stretches) < _LEAST:
        return []
    pagemap.write([head, *(run for run, _, _ in rest)], folder / f"{REST}{pagemap.path.name}")
    with pages.open("rb") as source, (folder / f"{REST}{pages.name}").open("wb") as target:
        for _, at, length in rest:
            _append(target, source, at, length)
    return stretches


def set_apart(folder: Path) -> None:
    """Add the table and the rest to a dump."""
    processes = {each.number(f.PID): each for each in CriuImage(folder / "pstree.img").messages}
    areas = {pid: _areas(folder, process) for pid, process in processes.items()}
    inherited: dict[int, set[_Range]] = {pid: set() for pid in processes}
    for pid, process in processes.items():  # CRIU lets a parent and its fork share these again
        if (parent := process.number(f.PARENT)) in areas:
            inherited[pid] |= (both := areas[pid].keys() & areas[parent].keys())
            inherited[parent] |= both
    stretches = []
    for pid, process in processes.items():
        plain = [at for at, area in areas[pid].items() if _is_plain(area)]
        if own := sorted({*plain} - inherited[pid]):
            stretches += _divide(folder, pid, [*_without(own, _kernels_pages(folder, process))])
    if stretches:
        table = b"".join(_ROW.pack(*each) for each in stretches)
        (folder / PART).write_bytes(formats.sealed(_MAGIC, table))


def _write(pid: int, source: int, address: int, length: int) -> bool:
    ours, theirs = ((ctypes.c_size_t * 2)(start, length) for start in (source, address))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return bool(_libc.process_vm_writev(pid, ours, one, theirs, one, no_flags) == length)


class Unfilled(Exception):
    """This machine does not let us write into the processes, so CRIU must do all of it."""


def fill(place: Path, pids: Mapping[int, int], progress: Progress) -> None:
    """Write the stretches into the processes, whose pids here are given by their own."""
    stretches = [*map(Stretch._make, _ROW.iter_unpack(formats.read_sealed(place / PART, _MAGIC)))]
    mine = threading.local()

    def copy(stretch: Stretch) -> None:
        if not hasattr(mine, "buffer"):
            mine.buffer = ctypes.create_string_buffer(_STEP)
        source, view = ctypes.addressof(mine.buffer), memoryview(mine.buffer)
        for at in range(0, stretch.length, _STEP):
            length = min(_STEP, stretch.length - at)
            if os.preadv(images[stretch.pages], [view[:length]], stretch.offset + at) != length:
                raise formats.damage(place / f"pages-{stretch.pages}.img", "is cut short")
            if not _write(pids[stretch.pid], source, stretch.address + at, length):
                raise Unfilled

    if not {each.pid for each in stretches} <= pids.keys():
        raise Unfilled
    with ExitStack() as stack:
        images = {
            number: stack.enter_context(formats.open_stored(place / f"pages-{number}.img")).fileno()
            for number in {each.pages for each in stretches}
        }
        # In turns, so that the threads seldom want the same process's lock.
        stretches.sort(key=lambda each: each.offset)
        in_parallel(copy, stretches, lambda each: each.length, "Filling their memory", progress)
