"""A store of snapshots, as the Python API has it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.driver.devicemap import DeviceMap
from ckptscope.checkpoint.errors import InUse
from ckptscope.checkpoint.host import nvml
from ckptscope.errors import Error
from ckptscope.snapshots import machine, scratch
from ckptscope.snapshots.inputs import Watch
from ckptscope.snapshots.starting import Replica, StartOptions, start
from ckptscope.store import collecting, pins, record, verifying
from ckptscope.store.folder import Folder
from ckptscope.store.formats import Chunk
from ckptscope.store.pins import Pin
from ckptscope.store.progress import Progress, ignore
from ckptscope.store.repository import Transfer
from ckptscope.store.verifying import Problem


class Snapshot(NamedTuple):
    """If it cannot be read, `error` says why, and the rest is empty."""

    name: str
    created: int = 0  # in seconds since 1970
    command: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    driver: str = ""
    gpus: tuple[str, ...] = ()  # the UUIDs of those that it uses
    gpu_bytes: int = 0
    stored_bytes: int = 0  # with the chunks that it shares with others
    chunk_bytes: int = 0  # the part of that which is chunks
    accelerated: bool = False  # all its GPU memory is in chunks, and none in CRIU's files
    error: str | None = None
    notes: tuple[str, ...] = ()  # what its save could not do
    mismatch: str | None = None  # why this machine cannot start it


def _read(place: Path) -> tuple[record.SnapshotRecord, list[Chunk]]:
    return (found := record.read(place)), record.chunks_of(place, found)


class Store:
    """A folder that keeps snapshots of process trees, and the images of suspended processes.

    `progress(step, done_bytes, total_bytes)` is called during long work, also from other threads.
    The total is 0 where it is unknown.
    """

    def __init__(self, folder: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
        self._folder = Folder(folder)
        self._progress = progress or ignore
        self.folder = self._folder.path

    def __repr__(self) -> str:
        return f"Store({str(self.folder)!r})"

    def save(
        self,
        name: str,
        pid: int,
        *,
        stop: bool = False,
        replace: bool = False,
        timeout_ms: int = 10_000,
        watch: Watch | None = None,
    ) -> Snapshot:
        """Save the process and all below it. They are then left as they were, or killed by `stop`.

        This needs root and CRIU 4. `timeout_ms` is how long the processes may take to lock.
        `watch` is for `serve`, which has the snapshot record what its program read.
        """
        from ckptscope.snapshots import saving

        options = saving.SaveOptions(stop, replace, timeout_ms, watch)
        saving.save(self._folder, name, pid, options, self._progress)
        return self._describe(name)

    def start(
        self,
        name: str,
        *,
        ports: Mapping[int, int] | None = None,
        log: str | os.PathLike[str] | None = None,
        device_map: DeviceMap | None = None,
        wait: float = 0,
        pull: str | None = None,
    ) -> Replica:
        """Start a replica in a session of its own, and return once it runs on the GPU.

        `ports` gives it new ports for old ones, where 0 is any free port. Its stdout and stderr are
        appended to `log`. It waits up to `wait` seconds for room on the GPU. With the URL of a
        remote as `pull`, it is pulled from there, and loaded while it arrives.
        """
        options = StartOptions(ports or {}, log, device_map, wait, pull)
        return start(self._folder, name, options, self._progress)

    def push(self, name: str, url: str, *, replace: bool = False, verify: bool = False) -> Transfer:
        """Copy a snapshot to `s3://`, `gs://`, `az://` or `file://`, but for what is there already.

        `verify` reads that back, and sends again what is damaged.
        """
        from ckptscope.store import transfers

        return transfers.push(self._folder, name, url, replace, verify, self._progress)

    def pull(self, name: str, url: str, *, replace: bool = False) -> Transfer:
        """Copy a snapshot from a remote, but for what is here already. The folder may be new."""
        from ckptscope.store import transfers

        return transfers.pull(self._folder, name, url, replace, self._progress)

    def snapshots(self, *names: str) -> list[Snapshot]:
        """Describe those of these snapshots that exist, by default all in the order of names."""
        self._folder.check_exists()
        with nvml.kept_open():
            found = [*map(self._describe, names or self._folder.snapshot_names())]
        return [
            each for each in found if not each.error or self._folder.place_of(each.name).exists()
        ]

    def pins(self) -> list[Pin]:
        """Describe the images that are kept for suspended processes and for plain CRIU dumps."""
        self._folder.check_exists()
        return [*pins.pins(self._folder)]

    def verify(self, *names: str) -> list[Problem]:
        """Read all that these snapshots and pins need, by default all, and return what is wrong."""
        self._folder.check_exists()
        with self._folder.locked():
            everything = [*self._folder.snapshot_names(), *self._folder.image_names()]
            return verifying.verify(self._folder, *self._sort(names or everything), self._progress)

    def remove(self, *names: str, exited: bool = False, wait: float = 60) -> int:
        """Remove snapshots and pins, then all that nothing needs. Return the bytes freed.

        With `exited`, the pins of this machine's exited processes go too. Freeing waits up to
        `wait` seconds for those who write to the store or start from it, and then raises `Busy`.
        """
        found = self.pins()
        snapshots, images = self._sort(names)
        for pin in found:
            if pin.name in images and pin.state == "in use":
                raise InUse(
                    f"Process {pin.pid} needs the image {pin.name}. Nothing was removed. "
                    "Resume or kill the process first.",
                )
        for name in snapshots:
            self._folder.withdraw(name)
        for name in {*images, *(pin.name for pin in found if exited and pin.state == "exited")}:
            pins.release(self._folder, name)
        scratch.collect()
        return collecting.collect(self._folder, wait)

    def _sort(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return which of the names are those of snapshots, and which of pins."""
        snapshots, images = {*self._folder.snapshot_names()}, {*self._folder.image_names()}
        for name in names:
            self._folder.place_of(name)
            if name not in snapshots and name not in images:
                raise self._folder.not_found(name)
        return sorted(snapshots & {*names}), sorted((images - snapshots) & {*names})

    def _describe(self, name: str) -> Snapshot:
        place = self._folder.place_of(name)
        try:
            found, chunks = self._folder.read_whole(name, lambda: _read(place))
            chunk_bytes = sum(chunk.file_bytes for chunk in chunks)
        except Error as error:
            return Snapshot(name, error=str(error))
        return Snapshot(
            name=name,
            created=found.created,
            command=tuple(found.command),
            ports=tuple(found.ports),
            driver=found.machine.driver,
            gpus=tuple(gpu.uuid for gpu in found.machine.gpus if gpu.held_bytes),
            gpu_bytes=sum(gpu.held_bytes for gpu in found.machine.gpus),
            stored_bytes=chunk_bytes + sum(part.size for part in found.parts),
            chunk_bytes=chunk_bytes,
            accelerated=all(member.manifest for member in found.members if member.has_image),
            notes=tuple(found.notes),
            mismatch=machine.mismatch(found.machine),
        )
