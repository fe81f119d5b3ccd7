"""What /proc says about a process."""

from __future__ import annotations

import errno
import os

from ckptscope.checkpoint.errors import NoProcess
from ckptscope.checkpoint.host.cheap_typing import NamedTuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PF_EXITING = 4
_OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Hints(dict[object, "Any"]):
    """Where in /proc something was last found, to look there first. It forgets all when full."""

    def __setitem__(self, key: object, place: object) -> None:
        if len(self) >= 4096:
            self.clear()
        super().__setitem__(key, place)


_links = Hints()  # in `map_files`, by pid and name


class Stat(NamedTuple):
    name: str
    state: str
    parent: int
    cpu_ticks: int
    started: int  # with the pid, this tells a process from a later one that has its number
    is_ending: bool  # or dead: its state says so only once its memory is freed, seconds later


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    path: str


def raise_if_our_limit(error: OSError) -> None:
    """Our running out of descriptors or memory says nothing about the process that we look at."""
    if error.errno in _OUR_LIMITS:
        raise error


def read(path: str) -> str:
    """The file's text, or nothing if it is gone or closed to us."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError as error:
        raise_if_our_limit(error)
        return ""


def lines(path: str) -> list[str]:
    """The file's lines. Only a line feed ends one: a name may hold what else `splitlines` takes."""
    return [line for line in read(path).split("\n") if line]


def stat(pid: int, tid: int | None = None) -> Stat | None:
    text = read(f"/proc/{pid}/stat" if tid is None else f"/proc/{pid}/task/{tid}/stat")
    if not text:
        return None
    name, _, rest = text.partition("(")[2].rpartition(")")
    fields = rest.split()
    ticks = int(fields[11]) + int(fields[12])
    is_ending = fields[0] in "ZX" or bool(int(fields[6]) & _PF_EXITING)
    return Stat(name, fields[0], int(fields[1]), ticks, int(fields[19]), is_ending)


def start_time(pid: int) -> int | None:
    found = stat(pid)
    return found.started if found else None


def is_alive(pid: int, started: int | None) -> bool:
    """Return whether the process that started then is there, and has not begun to exit."""
    found = stat(pid)
    return found is not None and found.started == started and not found.is_ending


def remains(pid: int, started: int | None) -> bool:
    """Return whether it still holds anything. Its first thread may be dead before the others."""
    if not (found := stat(pid)) or found.started != started:
        return False
    return found.state not in "ZX" or len(threads(pid)) > 1


def status(pid: int) -> dict[str, str]:
    pairs = (line.partition(":") for line in lines(f"/proc/{pid}/status"))
    return {key: value.strip() for key, _, value in pairs}


def memory_bytes(pid: int, key: str) -> int:
    """One of the sizes in its status, such as `RssAnon`. 0 if the process is gone."""
    return int(status(pid).get(key, "0").split()[0]) << 10


def no_such_process(pid: int) -> NoProcess:
    return NoProcess(f"There is no process {pid}. `ckptscope ps` lists the CUDA processes.")


def process_of(pid_or_tid: int) -> int:
    found = status(pid_or_tid)
    if "Tgid" not in found:
        raise no_such_process(pid_or_tid)
    return int(found["Tgid"])


def pid_namespace() -> int:
    """Ours, by its inode number; 0 if that is hidden."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


def _numbers_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError as error:
        raise_if_our_limit(error)
        return []


def numbered(folder: str) -> list[int]:
    return sorted(_numbers_in(folder))


def threads(pid: int) -> list[int]:
    """Return a process's threads, the oldest first. Their ids are in no order once ids wrap."""
    return _numbers_in(f"/proc/{pid}/task")


def _mapping(line: str) -> Mapping:
    span, permissions, _, _, _, *path = line.split(None, 5)
    start, end = (int(address, 16) for address in span.split("-"))
    return Mapping(start, end, permissions, "".join(path))


def mappings(pid: int) -> list[Mapping]:
    return [_mapping(line) for line in lines(f"/proc/{pid}/maps")]


def mapped_file(pid: int, name: str) -> str | None:
    """Return the path of a file that the process has mapped, and that has `name` in its path.

    An engine's maps take milliseconds to read, so we first look where the file was the last time.
    """
    try:
        link: str = _links[pid, name]
        if name in (path := os.readlink(link)):
            return path
    except (KeyError, OSError):
        pass
    maps = read(f"/proc/{pid}/maps")
    if (at := maps.find(name)) < 0:
        return None
    found = _mapping(maps[maps.rfind("\n", 0, at) + 1 : maps.find("\n", at)])
    _links[pid, name] = f"/proc/{pid}/map_files/{found.start:x}-{found.end:x}"
    return found.path


def descriptors(pid: int) -> dict[int, str]:
    """What each open descriptor names."""
    found = {}
    for fd in numbered(f"/proc/{pid}/fd"):
        try:
            found[fd] = os.readlink(f"/proc/{pid}/fd/{fd}")
        except OSError:
            continue
    return found


def variable(pid: int, name: str) -> str | None:
    """From the environment that the process started with."""
    pairs = (entry.partition("=") for entry in read(f"/proc/{pid}/environ").split("\0"))
    return next((value for key, _, value in pairs if key == name), None)


def numbers(path: str) -> dict[str, int]:
    """A file with a name and a number on each line, such as /proc/meminfo."""
    rows = (line.split() for line in lines(path))
    return {w[0].rstrip(":"): int(w[1]) for w in rows if len(w) > 1 and w[1].isdecimal()}


def command_line(pid: int) -> list[str]:
    return read(f"/proc/{pid}/cmdline").split("\0")[:-1]


def _kernel_threads() -> set[int]:
    """A host has a dozen for each core. In a pid namespace, process 2 is not their parent."""
    is_host = (parent := stat(2)) and (parent.name, parent.parent) == ("kthreadd", 0)
    return {*map(int, read("/proc/2/task/2/children").split())} if is_host else set()


def descendants(*roots: int) -> list[int]:
    """Parents come before their children."""
    children: dict[int, list[int]] = {}
    everybody, skipped = numbered("/proc"), _kernel_threads()
    for other in everybody:
        if other not in skipped and (found := stat(other)):
            children.setdefault(found.parent, []).append(other)
    family = [*roots]
    for member in family:
        family += children.pop(member, [])
    return family[len(roots) :]
