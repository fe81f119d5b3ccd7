"""Checksums of files that have no seal, in pieces so that threads can share a large one."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ckptscope.checkpoint.errors import Damaged
from ckptscope.store import formats
from ckptscope.store.progress import Progress, in_parallel
from ckptscope.store.record import PIECE, File

_READ = 1 << 20
_SMALL = 64 << 10


def _crc(path: Path, start: int) -> int:
    crc, buffer = 0, memoryview(bytearray(_READ))
    with formats.open_stored(path) as file:
        for offset in range(start, start + PIECE, _READ):
            if not (got := os.preadv(file.fileno(), [buffer], offset)):
                break
            crc = zlib.crc32(buffer[:got], crc)
    return crc


def stamp(info: os.stat_result) -> str:
    return f"{info.st_ino}:{info.st_ctime_ns}"


def is_untouched(file: File) -> bool:
    """Return whether the file, which has an absolute path, need not be read to know its content."""
    try:
        now = os.stat(file.path)
    except OSError:
        return False
    looks_same = (now.st_size, now.st_mtime_ns) == (file.size, file.modified_ns)
    return looks_same and file.stamp in ("", stamp(now))


def describe(folder: Path, paths: Sequence[str], step: str, progress: Progress) -> list[File]:
    """Read the files, whose paths are absolute or start from `folder`."""
    found = {path: (folder / path).stat() for path in paths}
    pieces = [(path, at) for path, info in found.items() for at in range(0, info.st_size, PIECE)]
    crcs = iter(
        in_parallel(
            lambda piece: _crc(folder / piece[0], piece[1]),
            pieces,
            lambda piece: min(PIECE, found[piece[0]].st_size - piece[1]),
            step,
            progress,
        )
    )
    return [
        File(path, size, info.st_mtime_ns, [next(crcs) for _ in range(0, size, PIECE)], stamp(info))
        for path, info in found.items()
        for size in [info.st_size]
    ]


def _is_as_described(path: str, file: File) -> bool:
    """A dump has a small file for each thread, and those are not worth a thread of ours."""
    with suppress(OSError):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            content = os.pread(fd, file.size + 1, 0)
        finally:
            os.close(fd)
        return len(content) == file.size and file.crcs == [zlib.crc32(content)] * bool(content)
    return False


def changes(
    folder: Path, files: Sequence[File], step: str, progress: Progress
) -> Iterator[Damaged]:
    """Yield an error for each file that is not as it was described."""
    doubtful = []
    for file in files:
        if file.size <= _SMALL and _is_as_described(f"{folder}/{file.path}", file):
            continue
        path = folder / file.path
        if not os.path.isfile(path):
            yield formats.damage(path, "is missing")
        elif (now := path.stat()).st_size != file.size:
            yield formats.damage(path, f"has {now.st_size} bytes, and had {file.size}")
        else:
            doubtful.append(file)
    read = {f.path: f.crcs for f in describe(folder, [f.path for f in doubtful], step, progress)}
    for file in doubtful:
        if file.crcs != read[file.path]:
            yield formats.damage(folder / file.path, "has changed")
