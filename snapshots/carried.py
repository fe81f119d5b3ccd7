"""A snapshot carries the files that its program holds and another machine would lack.

Those are what the program made, such as compiled kernels, and its shim, which an upgrade replaces.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from ckptscope.checkpoint.host import folders, procfs
from ckptscope.checkpoint.shim.channel import LIBRARY
from ckptscope.files import replacing
from ckptscope.snapshots import caches
from ckptscope.store import checksums, formats
from ckptscope.store.progress import ignore
from ckptscope.store.record import File, SnapshotRecord

_SHIM, _MADE = "shim-", "made-"
_LARGEST = 256 << 20  # a larger one is rather weights that it has downloaded


def _started_ns(pid: int) -> int:
    """Return a time just after the process started, by the clock of files."""
    since_boot = ((procfs.start_time(pid) or 0) + 1) * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + since_boot


def _made(root: int, needed: Mapping[str, os.stat_result]) -> Iterator[str]:
    """Yield what was written since the program started, or compiled by an earlier run of it."""
    began, unpacked = _started_ns(root), f"{os.path.abspath(folders.state_folder('made'))}/"
    is_cached = caches.matcher(lambda name: procfs.variable(root, name))
    for path, info in needed.items():
        is_new = all(began < at <= time.time_ns() for at in (info.st_mtime_ns, info.st_ctime_ns))
        is_made = is_new or is_cached(path) or path.startswith(unpacked)
        if is_made and info.st_size <= _LARGEST:
            yield path


def carry(root: int, needed: Mapping[str, os.stat_result], draft: Path) -> None:
    """Copy those of the needed files into the draft. A start knows each by its checksums."""
    shims = [path for path in needed if os.path.basename(path) == LIBRARY]
    parts = {path: f"{_MADE}{number}" for number, path in enumerate(_made(root, needed))}
    parts |= {path: f"{_SHIM}{number}" for number, path in enumerate(shims)}
    for path, part in parts.items():
        shutil.copyfile(path, draft / part)


def _unpack(place: Path, part: File, name: str) -> str:
    """A replica maps it from outside the store, which may go away or forbid running its files."""
    with formats.open_stored(place / part.path) as file:
        content = file.read()
    folder = folders.state_folder("shims" if part.path.startswith(_SHIM) else "made")
    path = Path(folder, hashlib.sha256(content).hexdigest(), name).absolute()
    if not (path.is_file() and path.read_bytes() == content):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(path) as copy:
            copy.write(content)
    return str(path)


def stand_ins(place: Path, found: SnapshotRecord) -> dict[str, str]:
    """Return, by the path of each carried file that has changed or gone, that of a copy of it."""
    parts = {(p.size, *p.crcs): p for p in found.parts if p.path.startswith((_SHIM, _MADE))}
    return {
        need.path: _unpack(place, part, os.path.basename(need.path))
        for need in found.needs
        if (part := parts.get((need.size, *need.crcs)))
        and not checksums.is_untouched(need)
        and any(checksums.changes(Path("/"), [need], "", ignore))
    }
