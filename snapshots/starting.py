"""Start a replica of a snapshot: check, read ahead, restore with CRIU, and resume."""

import functools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.admission import hostroom
from ckptscope.checkpoint.driver import devicemap
from ckptscope.checkpoint.errors import Damaged
from ckptscope.checkpoint.host import folders, killing, nvml
from ckptscope.checkpoint.job import Job
from ckptscope.checkpoint.shim import store
from ckptscope.errors import Error, UsageError
from ckptscope.snapshots import (
    carried,
    checked,
    machine,
    mounts,
    own_files,
    ports,
    restoring,
    tree,
)
from ckptscope.snapshots.criu import bulk, program
from ckptscope.snapshots.criu.fields import FILES
from ckptscope.snapshots.criu.wire import CriuImage
from ckptscope.store import checksums, formats, record
from ckptscope.store.errors import Mismatch
from ckptscope.store.folder import Folder, check_ours
from ckptscope.store.formats import Chunk
from ckptscope.store.progress import Progress, Steps, threads, watching
from ckptscope.store.record import SnapshotRecord

_SAMPLE = 100
_MEND = "Copy the store again, or save the snapshot anew."


class Replica(NamedTuple):
    """A started snapshot."""

    pid: int  # of its root, as the caller sees it
    ports: dict[int, int]  # the port that it has in place of each of the snapshot's
    log: str  # the file that gets its stdout and stderr
    id: str  # random. The replica finds it in /dev/shm/ckptscope-replica
    sockets: dict[str, str]  # where to reach each Unix socket whose name was taken
    copies: tuple[str, ...]  # the files that it writes to a copy of, which ends with it
    seconds: dict[str, float]  # that each step of the start took


class StartOptions(NamedTuple):
    ports: Mapping[int, int]
    log: str | os.PathLike[str] | None
    device_map: devicemap.DeviceMap | None
    wait: float
    remote: str | None  # the URL to pull it from


def _is_memory(part: record.File) -> bool:
    """CRIU only copies these, so they can be checked while it works."""
    return part.path.removeprefix(bulk.REST).startswith("pages-")


def _check_parts(place: Path, parts: Iterable[record.File], progress: Progress) -> None:
    for change in checksums.changes(place, [*parts], "Checking the snapshot", progress):
        raise change


def _look_for(folder: Folder, chunks: Sequence[Chunk]) -> None:
    """The shim checks each as it reads it."""
    if chunks:
        formats.check_key(folder.key)
    for chunk in chunks:
        with suppress(OSError):
            if os.stat(folder.chunk_path(chunk)).st_size == chunk.file_bytes:
                continue
        folder.check_chunk(chunk)  # says what is wrong


def _check_needs(needs: Sequence[record.File], progress: Progress) -> None:
    if changes := checked.changes(needs, "Checking the program's files", progress):
        more = f" So have {len(changes) - 1} more of its files." if changes[1:] else ""
        raise Mismatch(
            f"The program's file {changes[0]}{more} Put back what it had, or save it anew."
        )


def _fits_in_cache(chunks: Sequence[Chunk]) -> bool:
    room = min(hostroom.rooms(os.getpid()).values(), default=0)
    return 2 * sum(chunk.length for chunk in chunks) < room


def _seem_cached(folder: Folder, chunks: Sequence[Chunk]) -> bool:
    """Return whether a sample of the chunks is in the page cache. Reading those would cost CPU."""
    if not hasattr(os, "RWF_NOWAIT"):  # a Python that was built for an old glibc, such as conda's
        return False
    for chunk in chunks[:: len(chunks) // _SAMPLE + 1]:
        try:
            with open(folder.chunk_path(chunk), "rb", buffering=0) as file:
                os.preadv(file.fileno(), [bytearray(1)], chunk.length // 2, os.RWF_NOWAIT)
        except OSError:
            return False
    return True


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

    readers = [threading.Thread(target=read, daemon=True) for _ in range(min(threads(), len(left)))]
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
    stack: ExitStack,
    name: str,
    place: Path,
    found: SnapshotRecord,
    options: StartOptions,
    paths: dict[str, str],
) -> restoring.ReplicaPlan:
    """Settle what the replica gets in place of what others have. It is ours during `stack`."""
    files, replica_id = CriuImage(place / FILES), os.urandom(8).hex()
    is_sealed = mounts.are_allowed()
    can_move = is_sealed and found.follows_routes
    chosen = ports.choose(stack, files, options.ports, can_move)
    names = ports.new_names(ports.names_to_move(stack, files, is_sealed, can_move), replica_id)
    own_files.check_sole(stack, found)
    takes_over, log = own_files.can_take_over(stack, found), _log_path(name, options.log)
    return restoring.ReplicaPlan(
        program.locate(), place, found, files, replica_id, chosen, names, paths, takes_over, log
    )


def _replica(plan: restoring.ReplicaPlan, pid: int, steps: Steps) -> Replica:
    copied = (file.path for file in plan.found.own if not own_files.is_in_memory(file))
    sockets = {
        ports.as_listed(old): f"/proc/{pid}/root{new.decode()}" for old, new in plan.names.items()
    }
    copies = () if plan.takes_over else tuple(copied)
    return Replica(pid, plan.ports, plan.log, plan.replica_id, sockets, copies, steps.seconds)


def _resume(pids: list[int], moves: dict[str, str], wait: float) -> None:
    try:
        Job(pids).resume(moves or None, wait=wait)
    except Error as error:
        error.args = (f"{error} The replica was killed.",)
        error.command = None
        error.options = tuple(option for option in error.options if option != "force")
        raise


@contextmanager
def _opening_nvml() -> Iterator[None]:
    """NVML is slow to start, so another thread does that, and keeps it open during the block."""
    over = threading.Event()

    def keep_open() -> None:
        with nvml.kept_open():
            over.wait()

    (keeper := threading.Thread(target=keep_open, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        keeper.join()


def _start(folder: Folder, name: str, options: StartOptions, progress: Progress) -> Replica:
    steps = Steps(progress)
    with ExitStack() as stack:
        stack.enter_context(_opening_nvml())
        arrival = None
        if options.remote is None:
            folder.check_exists()
            stack.enter_context(folder.locked())
            place = folder.place_of(name)
            check_still_there = stack.enter_context(folder.reading(name))
        else:
            from ckptscope.store.transfers import arriving

            arrival = stack.enter_context(arriving(folder, name, options.remote, progress))
            place = arrival.place
            steps.end("pull")
        for path in (folder.snapshots, place):
            check_ours(path)
        found = record.read(place)
        _check_parts(place, filterfalse(_is_memory, found.parts), progress)
        paths = carried.stand_ins(place, found)
        needs = [need for need in found.needs if need.path not in paths]

        @functools.cache
        def check_the_rest() -> tuple[dict[str, str], bool]:
            """Return the device map, and whether the chunks will be in the page cache."""
            program.find()  # says if it is too old
            moves = machine.check(found.machine, options.device_map)
            _check_needs(needs, progress)
            chunks = record.chunks_of(place, found)
            fit = _fits_in_cache(chunks)
            if not arrival:  # which has checked all that it brings
                if fit and not _seem_cached(folder, chunks):
                    ahead.enter_context(_reading_ahead(folder, chunks))
                _check_parts(place, filter(_is_memory, found.parts), progress)
                _look_for(folder, chunks)
            return moves, fit

        ahead = stack.enter_context(ExitStack())
        with ExitStack() as reserved:
            try:
                plan = _plan(reserved, name, place, found, options, paths)
            except Error:
                machine.check(found.machine, options.device_map)  # which no other port would cure
                raise
            here = restoring.restore(stack, plan, check_the_rest, steps)
        if not arrival:
            check_still_there()
        moves, is_prefetched = check_the_rest()
        own_pids = (found.pid, *(member.pid for member in found.members))
        living = killing.remaining(killing.identified(here.values()))
        if not all(here.get(pid) in living for pid in own_pids):
            raise Error(f"It exited as soon as it was restored. Its output is in {plan.log}.")
        pids = [here[member.pid] for member in found.members]
        for member in found.members:
            if member.manifest:
                store.rehome(here[member.pid], str(folder.path), is_prefetched)
                if arrival and not store.await_chunks(here[member.pid], arrival.marker):
                    arrival.wait()
        with watching("Loading GPU memory", lambda: tree.bytes_moved(pids, "rchar"), progress):
            _resume(pids, moves, options.wait)
        steps.end("gpu")
        if arrival:
            arrival.publish()
        folder.mark_used(name)
    steps.end("tidy")
    return _replica(plan, here[found.pid], steps)


def start(folder: Folder, name: str, options: StartOptions, progress: Progress) -> Replica:
    """Return a replica that runs on the GPU. If that fails, no process of it is left."""
    try:
        return _start(folder, name, options, progress)
    except Error as error:
        if not isinstance(error, UsageError) and error.code != "not_found":
            mend = f" {_MEND}" if isinstance(error, Damaged) and options.remote is None else ""
            error.args = (f"Cannot start {name}. {error}{mend}",)
        raise
