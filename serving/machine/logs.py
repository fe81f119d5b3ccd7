"""The servers' logs: one file for each living server, read from its end and kept small."""

import errno
import itertools
import os
import re
import shutil
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ckptscope.serving.engines.keys import RANDOM_KEY
from ckptscope.text import MIB, printable

_LARGEST = 16 * MIB
_LOW_DISK = 64 * MIB
_LARGEST_ON_LOW_DISK = MIB // 4
_READ_FOR_CAUSE = 16 << 10
_LINES_QUOTED, _LONGEST_LINE = 4, 300
_TROUBLE = re.compile(r"error|fail|fatal|cannot|unable|not found|no such|out of memory|oom", re.I)


class Logs:
    """No two living servers share a log, so the processes that write to one are one server's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._taken: set[Path] = set()
        self._lock = threading.Lock()

    def take(self, file_name: str, in_use: str | None = None) -> Path:
        """Return the first of a model's logs that is free, or the one that a server has already."""
        with self._lock:
            names = (f"{file_name}{f'.{n}' * (n > 1)}.log" for n in itertools.count(1))
            paths = (self._folder / name for name in names)
            path = Path(in_use) if in_use else next(one for one in paths if one not in self._taken)
            self._taken.add(path)
            return path

    def release(self, log: Path) -> None:
        self._taken.discard(log)

    def of(self, file_name: str) -> list[Path]:
        """Return a model's logs, the one that was last written to last."""
        found = []
        for path in (self._folder / f"{file_name}.log", *self._folder.glob(f"{file_name}.*.log")):
            with suppress(OSError):
                found.append((path.stat().st_mtime, path))
        return [path for _, path in sorted(found)]

    def trim(self) -> None:
        """Keep a log that has grown large as NAME.1, and start it afresh. On a disk that is nearly
        full, keep only the last lines."""
        with suppress(OSError):
            is_low = shutil.disk_usage(self._folder).free < _LOW_DISK
            for log in self._folder.glob("*.log*") if is_low else list(self._taken):
                with suppress(OSError):
                    _trim(log, is_low)


def _trim(log: Path, is_low: bool) -> None:
    if log.suffix != ".log":
        return log.unlink()
    if log.stat().st_size <= (_LARGEST_ON_LOW_DISK if is_low else _LARGEST):
        return
    most = _LARGEST_ON_LOW_DISK // 4 if is_low else _LARGEST
    with log.open("rb+") as file:
        file.seek(-most, os.SEEK_END)
        kept = file.read(2 * most)
        file.truncate(0)  # first, since the copy may find no room
    with (log if is_low else log.with_suffix(".log.1")).open("ab" if is_low else "wb") as file:
        file.write(kept)


def open_for_server(log: Path) -> BinaryIO:
    """Open the log for appending, unless its disk is full: few programs survive a failed print."""
    log.parent.mkdir(0o700, parents=True, exist_ok=True)
    if shutil.disk_usage(log.parent).free < _LARGEST_ON_LOW_DISK:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return log.open("ab")


def tail(log: Path, most_bytes: int, keys: Iterable[str | None] = (), start: int = 0) -> str:
    """Return the end of what was written after that offset. Engines print their keys: not here."""
    with suppress(OSError), log.open("rb") as file:
        length = file.seek(0, os.SEEK_END)
        begin = file.seek(max(start if start <= length else 0, length - most_bytes))
        text = file.read(most_bytes).decode(errors="replace")
        if begin and begin != start:
            text = text.partition("\n")[2] or text
        for key in filter(None, keys):
            text = text.replace(key, "[key]")
        return RANDOM_KEY.sub("[key]", text)
    return ""


def last_lines(log: Path, keys: Iterable[str | None], start: int) -> list[str]:
    """Return the last lines that say anything."""
    lines = tail(log, _READ_FOR_CAUSE, keys, start).splitlines()
    return [printable(line.rstrip()[:_LONGEST_LINE]) for line in lines if line.strip()][-40:]


def cause(lines: list[str]) -> str:
    """Return the few lines that best explain an end: the first that tell of trouble, which the
    others follow from, and the last."""
    troubled = [at for at, line in enumerate(lines) if _TROUBLE.search(line)]
    chosen = {*troubled[:2], *troubled[-1:]}
    for at in reversed(range(len(lines))):
        if len(chosen) < _LINES_QUOTED:
            chosen.add(at)
    return " | ".join(lines[at].strip() for at in sorted(chosen))
