"""The files that a program writes, locks or keeps in /dev/shm. No two replicas may share one."""

import fcntl
import os
import shutil
import signal
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.errors import Busy
from ckptscope.checkpoint.host import procfs
from ckptscope.snapshots.mounts import SHARED_MEMORY
from ckptscope.snapshots.reservations import reserve
from ckptscope.store import checksums, formats
from ckptscope.store.progress import ignore
from ckptscope.store.record import OwnFile, SnapshotRecord
from ckptscope.text import printable

LARGEST = 256 << 20  # outside /dev/shm. A replica's copy takes RAM.
NOT_FILES = ("/proc/", "/sys/")
_DELETED = " (deleted)"


class Survey(NamedTuple):
    """What a running tree holds. The record has fields of the first three names."""

    own: list[OwnFile]
    shared: dict[str, str]
    sole: list[str]
    sources: dict[str, str]  # where to copy each part from
    renamed: dict[str, str]  # a file's name, by the one that it was opened under and has lost


class _Held(NamedTuple):
    path: str
    source: str  # in /proc
    is_exclusive: bool


def _held(pid: int) -> Iterator[_Held]:
    for fd, path in procfs.descriptors(pid).items():
        if path.startswith("/"):
            info = [line.split() for line in procfs.lines(f"/proc/{pid}/fdinfo/{fd}")]
            flags = next((int(words[1], 8) for words in info if words[0] == "flags:"), 0)
            writes = flags & (os.O_ACCMODE | os.O_APPEND) != os.O_WRONLY | os.O_APPEND
            locks = any(words[0] == "lock:" and "WRITE" in words for words in info)
            yield _Held(
                path, f"/proc/{pid}/fd/{fd}", locks or bool(writes and flags & os.O_ACCMODE)
            )
    for each in procfs.mappings(pid):
        if each.permissions.endswith("s") and each.path.startswith("/"):
            source = f"/proc/{pid}/map_files/{each.start:x}-{each.end:x}"
            yield _Held(each.path, source, "w" in each.permissions)


def _other_name(pid: int, found: os.stat_result) -> str | None:
    """libc makes a semaphore under a temporary name, and then links it to the real one."""
    for entry in os.scandir(f"/proc/{pid}/root{SHARED_MEMORY}"):
        with suppress(OSError):
            if os.path.samestat(entry.stat(follow_symlinks=False), found):
                return f"{SHARED_MEMORY}/{entry.name}"
    return None


def survey(pids: Sequence[int]) -> Survey:
    """Look at a tree, given from its root down. Its standard streams are replaced, not copied."""
    streams = {to for pid in pids for fd, to in procfs.descriptors(pid).items() if fd in (1, 2)}
    result, seen = Survey([], {}, [], {}, {}), {*streams}
    for held in (held for pid in pids for held in _held(pid)):
        is_memory = held.path.startswith(f"{SHARED_MEMORY}/")
        if held.path in seen or held.path.startswith(NOT_FILES):
            continue
        if not is_memory and (not held.is_exclusive or held.path.endswith(_DELETED)):
            continue
        try:
            found = os.stat(held.source)
        except FileNotFoundError:
            continue
        seen.add(path := held.path)
        is_file, part = stat.S_ISREG(found.st_mode), f"shared-{len(result.sources)}"
        if is_file and path.endswith(_DELETED):
            opened_as = path.removesuffix(_DELETED)
            if not (name := _other_name(pids[0], found)):
                result.shared[opened_as], result.sources[part] = part, held.source
                continue
            path = result.renamed[opened_as] = name
        if is_file and (is_memory or found.st_size <= LARGEST):
            if all(each.path != path for each in result.own):
                mode = stat.S_IMODE(found.st_mode)
                result.own.append(OwnFile(path, part, mode, found.st_uid, found.st_gid))
                result.sources[part] = path
        elif held.is_exclusive and (is_file or stat.S_ISDIR(found.st_mode)):
            result.sole.append(path)
    return result


def _is_held(path: str) -> bool | None:
    """Return whether anybody has the file open, or the folder locked. None if that is unknown."""
    try:
        with ExitStack() as stack:
            stack.callback(os.close, fd := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            if os.path.isdir(path):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            else:  # only its sole user gets a lease. If it is broken, SIGIO would end us.
                fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False


def check_sole(stack: ExitStack, found: SnapshotRecord) -> None:
    for path in found.sole:
        if not reserve(stack, path) or _is_held(path):
            raise Busy(
                f"It writes to or locks {printable(path)}, which another process is using. A "
                f"replica gets no copy of a folder, or of a file of more than {LARGEST >> 20} MiB. "
                "Stop that process first."
            )


def is_in_memory(file: OwnFile) -> bool:
    """Return whether it lies right in /dev/shm, of which each replica has its own."""
    return os.path.dirname(file.path) == SHARED_MEMORY


def can_take_over(stack: ExitStack, found: SnapshotRecord) -> bool:
    """Return whether the replica may go on with the files themselves, as its program would have.

    It gets all or none, since a database and its journal must fit together.
    """
    parts = {part.path: part for part in found.parts}
    for file in (file for file in found.own if not is_in_memory(file)):
        if not reserve(stack, file.path) or _is_held(file.path) is not False:
            return False
        if os.path.lexists(file.path):
            saved = parts[file.part]._replace(path=file.path)
            if any(checksums.changes(Path("/"), [saved], "", ignore)):
                return False
            if stat.S_IMODE(os.stat(file.path).st_mode) != file.mode:
                return False
    return True


def make(path: str, file: OwnFile, content: Path | None) -> None:
    """Make a new file with the owner and the mode that `file` had, and its folders if need be."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as copy:
        if content:
            with formats.open_stored(content) as source:
                shutil.copyfileobj(source, copy)
        os.fchown(copy.fileno(), file.user, file.group)
        os.fchmod(copy.fileno(), file.mode)
