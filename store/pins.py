"""The manifests in `images/`, each of which keeps a suspended or dumped process's chunks."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.host.namespaces import clock_ahead_ns, own_pid
from ckptscope.store import formats
from ckptscope.store.folder import Folder

_HOST_PID_NAMESPACE = 0xEFFFFFFC
_OWNER = re.compile(r"(\S*) (\d+) (\d+) (\d+)")


class Pin(NamedTuple):
    """`state` is `in use`, `exited`, `dumped`, `elsewhere` (not to be seen) or `damaged`."""

    name: str
    state: str
    created: int = 0
    host: str = ""
    pid: int = 0  # as the process itself knows it
    stored_bytes: int = 0


def _started(pid: int) -> float | None:
    """Return when the process started, in ticks of its own clock, if it lives."""
    if not (found := procfs.stat(pid)) or found.state in "ZX":
        return None
    return found.started + clock_ahead_ns(pid, "boottime") / 1e9 * os.sysconf("SC_CLK_TCK")


def _is_writer(manifest: formats.Manifest, pid: int, started: float | None) -> bool:
    return pid == manifest.pid and started is not None and abs(started - manifest.started) < 2


def _is_owner(pid: int, manifest: formats.Manifest) -> bool:
    return (started := _started(pid)) is not None and _is_writer(manifest, own_pid(pid), started)


def _boot() -> str:
    return procfs.read("/proc/sys/kernel/random/boot_id").strip()


def owner(pid: int) -> str | None:
    """Return a text by which `owned_by` finds the process's pins, also once it has ended."""
    with suppress(OSError):
        if (started := _started(pid)) is not None:
            namespace = os.stat(f"/proc/{pid}/ns/pid").st_ino
            return f"{_boot()} {namespace} {own_pid(pid)} {round(started)}"
    return None


def owned_by(folder: Folder, owners: Iterable[str]) -> Iterator[str]:
    """Yield the names of the pins that those processes wrote. Other texts are passed over."""
    known = [found.groups() for each in owners if (found := _OWNER.fullmatch(each))]
    for name in folder.image_names() if known else ():
        with suppress(Refused):
            manifest = formats.read_manifest(folder.images / name)
            if any(
                (boot, int(namespace)) == (manifest.boot, manifest.pid_namespace)
                and _is_writer(manifest, int(pid), int(started))
                for boot, namespace, pid, started in known
            ):
                yield name


def _state(manifest: formats.Manifest) -> str:
    if manifest.dumped:
        return "dumped"
    if manifest.boot != _boot():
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


def chunks_of(folder: Folder, name: str) -> list[formats.Chunk]:
    try:
        return formats.read_manifest(folder.images / name).chunks
    except Refused:
        if os.path.lexists(folder.images / name):
            raise
        return []  # its process has just resumed
