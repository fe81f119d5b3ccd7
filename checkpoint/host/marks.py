"""What clients tell each other about a process, across users and containers.

Whoever may drive a process can open its two service pipes, whatever else they share. So the marks
are put on those pipes, where the driver and the program do not look:

- A *flag* is a pipe's execute bit. It lasts as long as the process.
- A *sign* is a lock on one byte, whose offset is the message. It lasts as long as the open file
  that it was taken through, and so cannot outlive those who show it.

Where the kernel supports neither, no mark is seen and nothing fails.
"""

import fcntl
import os
import stat
import struct
from contextlib import suppress

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_GET, _SET = 36, 37  # F_OFD_GETLK and F_OFD_SETLK, which a Python built for an old glibc lacks


def has_flag(pipe: int | str) -> bool:
    try:
        return bool(os.stat(pipe).st_mode & stat.S_IXUSR)
    except OSError:
        return False


def set_flag(pipe: int | str, raised: bool) -> bool:
    """Raise or lower the flag of a pipe, and return whether that worked."""
    with suppress(OSError):
        if stat.S_ISFIFO(mode := os.stat(pipe).st_mode):
            os.chmod(pipe, stat.S_IMODE(mode) & ~stat.S_IXUSR | stat.S_IXUSR * raised)
            return True
    return False


def _lock(fd: int, command: int, kind: int, offsets: range) -> int | None:
    with suppress(OSError):
        request = _FLOCK.pack(kind, os.SEEK_SET, offsets.start, len(offsets), 0)
        kind, _, start, _, _ = _FLOCK.unpack(fcntl.fcntl(fd, command, request))
        return None if kind == fcntl.F_UNLCK else int(start)
    return None


def show_sign(fd: int, offset: int) -> None:
    _lock(fd, _SET, fcntl.F_RDLCK, range(offset, offset + 1))


def remove_signs(fd: int, offsets: range) -> None:
    _lock(fd, _SET, fcntl.F_UNLCK, offsets)


def find_sign(fd: int, offsets: range) -> int | None:
    """Return the offset of a sign that somebody shows through another open file, if any does."""
    return _lock(fd, _GET, fcntl.F_WRLCK, offsets)
