"""Start a replica of a snapshot: check, read ahead, restore with CRIU, and resume."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.admission import hostroom
from ckptscope.checkpoint.driver import devicemap
from ckptscope.checkpoint.errors import Damaged
from ckptscope.checkpoint.host import folders, nvml
from ckptscope.checkpoint.job import Job
from ckptscope.checkpoint.shim import store
from ckptscope.errors import Error, UsageError
from ckptscope.snapshots import (
    checked,
    machine,
    mounts,
    old_shims,
    own_files,
    ports,
    restoring,
    tree,
)
from ckptscope.snapshots.criu import program
from ckptscope.snapshots.criu.fields import FILES
from ckptscope.snapshots.criu.wire import Image
from ckptscope.store import checksums, formats, record
from ckptscope.store.errors import Mismatch
from ckptscope.store.folder import Folder
from ckptscope.store.formats import Chunk
from ckptscope.store.progress import Progress, threads, watching
from ckptscope.store.record import Record

_MEND = "Copy the store again, or save the snapshot anew."


class Replica(NamedTuple):
    """A started snapshot."""

    pid: int  # of its root, as the caller sees it
    ports: dict[int, int]  # the port that it has in place of each of the snapshot's
    log: str  # the file that gets its stdout and stderr
    id: str  # random. The replica finds it in /dev/shm/ckptscope-replica
    sockets: dict[str, str]  # where to reach each Unix socket whose name was taken
    copies: tuple[str, ...]  # the files that it writes to a copy of, which ends with it


class Wishes(NamedTuple):
    ports: Mapping[int, int]
    log: str | os.PathLike[str] | None
    device_map: devicemap.DeviceMap | None
    wait: float


def _check_stored(
    folder: Folder, place: Path, found: Record, progress: Progress
) -> Sequence[Chunk]:
    """The chunks are only looked for. The shim checks each as it reads it."""
    for change in checksums.changes(place, found.parts, "Checking the snapshot", progress):
        raise change
    chunks = record.chunks_of(place, found)
    if chunks:
        formats.check_key(folder.key)
    for chunk in chunks:
        with suppress(OSError):
            if os.stat(folder.chunk_path(chunk)).st_size == chunk.file_bytes:
                continue
        folder.check_chunk(chunk)  # says what is wrong
    return chunks


def _check_needs(needs: Sequence[record.File], progress: Progress) -> None:
    if changes := checked.changes(needs, "Checking the program's files", progress):
        more = f" So have {len(changes) - 1} more of its files." if changes[1:] else ""
        raise Mismatch(
            f"The program's file {changes[0]}{more} Put back what it had, or save it anew."
        )


def _fits_in_cache(chunks: Sequence[Chunk]) -> bool:
    room = min(hostroom.rooms(os.getpid()).values(), default=0)
    return 2 * sum(chunk.length for chunk in chunks) < room


@contextmanager
def _reading_ahead(folder: Folder, chunks: Sequence[Chunk]) -> Iterator[None]:
    """During the block, threads bring the chunks into the page cache."""
    left = [*reversed(chunks)]

    def read() -> None:
        with suppress(IndexError, OSError), open(os.devnull, "wb") as sink:
            while True:
                chunk = left.pop()
                fd = os.open(folder.chunk_path(chunk), os.O_RDONLY | os.O_NONBLOCK)
                try:
                    os.sendfile(sink.fileno(), fd, 0, chunk.file_bytes)
                finally:
                    os.close(fd)

    readers = [threading.Thread(target=read, daemon=True) for _ in range(threads())]
    for reader in readers:
        reader.start()
    try:
        yield
    finally:
        left.clear()
        for reader in readers:
            reader.join()


def _log_path(name: str, path: str | os.PathLike[str] | None) -> str:
    if path is None:
        os.makedirs(logs := folders.state_folder("logs"), 0o700, exist_ok=True)
        path = os.path.join(logs, f"{name}.log")
    return os.path.abspath(path)


def _plan(
    stack: ExitStack, place: Path, found: Record, wishes: Wishes, paths: dict[str, str]
) -> restoring.Plan:
    """Settle what the replica gets in place of what others have. It is ours during `stack`."""
    files, replica_id = Image(place / FILES), os.urandom(8).hex()
    is_sealed = mounts.are_allowed()
    can_move = is_sealed and found.follows_routes
    chosen = ports.choose(stack, files, wishes.ports, can_move)
    names = ports.new_names(ports.names_to_move(stack, files, is_sealed, can_move), replica_id)
    own_files.check_sole(stack, found)
    takes_over, log = own_files.can_take_over(stack, found), _log_path(place.name, wishes.log)
    return restoring.Plan(
        program.find(), place, found, files, replica_id, chosen, names, paths, takes_over, log
    )


def _replica(plan: restoring.Plan, pid: int) -> Replica:
    copied = (file.path for file in plan.found.own if not own_files.is_in_memory(file))
    sockets = {
        ports.as_listed(old): f"/proc/{pid}/root{new.decode()}" for old, new in plan.names.items()
    }
    copies = () if plan.takes_over else tuple(copied)
    return Replica(pid, plan.ports, plan.log, plan.replica_id, sockets, copies)


def _resume(pids: list[int], moves: dict[str, str], wait: float) -> None:
    try:
        Job(pids).resume(moves or None, wait=wait)
    except Error as error:
        error.args = (f"{error} The replica was killed.",)
        error.command = None
        error.options = tuple(option for option in error.options if option != "force")
        raise


def _start(folder: Folder, name: str, wishes: Wishes, progress: Progress) -> Replica:
    with ExitStack() as stack:
        stack.enter_context(folder.locked())
        place = folder.place_of(name)
        check_still_there = stack.enter_context(folder.reading(name))
        for path in (folder.snapshots, place):
            folder.check_ours(path)
        found = record.read(place)
        chunks = _check_stored(folder, place, found, progress)
        is_prefetched = _fits_in_cache(chunks)
        stack.enter_context(_reading_ahead(folder, chunks if is_prefetched else ()))
        stack.enter_context(nvml.kept_open())
        moves = machine.check(found.machine, wishes.device_map)
        shims = old_shims.stand_ins(place, found)
        _check_needs([need for need in found.needs if need.path not in shims], progress)
        with ExitStack() as claims:
            plan = _plan(claims, place, found, wishes, shims)
            with watching("Restoring the processes", lambda: 0, progress):
                here = restoring.restore(stack, plan)
        check_still_there()
        if not {found.pid, *(member.pid for member in found.members)} <= here.keys():
            raise Error(f"It exited as soon as it was restored. Its output is in {plan.log}.")
        pids = [here[member.pid] for member in found.members]
        for member in found.members:
            if member.manifest:
                store.rehome(here[member.pid], str(folder.path), is_prefetched)
        with watching("Loading GPU memory", lambda: tree.bytes_moved(pids, "rchar"), progress):
            _resume(pids, moves, wishes.wait)
        return _replica(plan, here[found.pid])


def start(folder: Folder, name: str, wishes: Wishes, progress: Progress) -> Replica:
    """Return a replica that runs on the GPU. If that fails, no process of it is left."""
    try:
        return _start(folder, name, wishes, progress)
    except Error as error:
        if not isinstance(error, UsageError) and error.code != "not_found":
            mend = f" {_MEND}" if isinstance(error, Damaged) else ""
            error.args = (f"Cannot start {name}. {error}{mend}",)
        raise
