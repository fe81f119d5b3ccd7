"""The manifests in `images/`, each of which keeps a suspended or dumped process's chunks."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.host import procfs
from ckptscope.snapshots import formats
from ckptscope.snapshots.folder import Folder
from ckptscope.snapshots.tree import own_pid

_HOST_PID_NAMESPACE = 0xEFFFFFFC


class Pin(NamedTuple):
    """`state` is `in use`, `exited`, `dumped`, `elsewhere` (not to be seen) or `damaged`."""

    name: str
    state: str
    created: int = 0
    host: str = ""
    pid: int = 0  # as the process itself knows it
    stored_bytes: int = 0


def _clock_offset(pid: int | str) -> float:
    """Return the ticks that its time namespace adds to times since boot. CRIU makes one."""
    for line in procfs.lines(f"/proc/{pid}/timens_offsets"):
        clock, seconds, nanoseconds = line.split()
        if clock in ("boottime", str(time.CLOCK_BOOTTIME)):
            return (int(seconds) + int(nanoseconds) / 1e9) * os.sysconf("SC_CLK_TCK")
    return 0


def _is_owner(pid: int, manifest: formats.Manifest) -> bool:
    found = procfs.stat(pid)
    if not found or found.state in "ZX" or own_pid(pid) != manifest.pid:
        return False
    return abs(found.started + _clock_offset(pid) - _clock_offset("self") - manifest.started) < 2


def _state(manifest: formats.Manifest) -> str:
    if manifest.dumped:
        return "dumped"
    if manifest.boot != procfs.read("/proc/sys/kernel/random/boot_id").strip():
        return "elsewhere"
    ours = procfs.pid_namespace()
    is_beside_us = manifest.pid_namespace == ours
    pids = [manifest.pid] if is_beside_us else procfs.numbered("/proc")
    if any(_is_owner(pid, manifest) for pid in pids):
        return "in use"
    return "exited" if is_beside_us or ours == _HOST_PID_NAMESPACE else "elsewhere"


def pins(folder: Folder) -> Iterator[Pin]:
    for name in folder.image_names():
        try:
            found = formats.read_manifest(folder.images / name)
        except Refused:
            if os.path.lexists(folder.images / name):  # or else its process has just resumed
                yield Pin(name, "damaged")
            continue
        stored = sum(chunk.file_bytes for chunk in found.chunks)
        yield Pin(name, _state(found), found.created, found.host, found.pid, stored)


def release(folder: Folder, name: str) -> None:
    with suppress(FileNotFoundError):
        (folder.images / name).unlink()
