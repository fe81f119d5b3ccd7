"""Start a replica of a snapshot: check, read ahead, restore with CRIU, and resume."""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.admission import hostroom
from ckptscope.checkpoint.driver import devicemap, store
from ckptscope.checkpoint.driver.guardian import Guardian
from ckptscope.checkpoint.errors import Busy
from ckptscope.checkpoint.host import folders, nvml, procfs
from ckptscope.checkpoint.job import Job
from ckptscope.errors import Error, UsageError
from ckptscope.snapshots import checksums, formats, machine, old_shims, ports, record, tree, upkeep
from ckptscope.snapshots.criu import images, program
from ckptscope.snapshots.criu.fields import FILES
from ckptscope.snapshots.criu.wire import Image
from ckptscope.snapshots.errors import CriuFailed, Damaged, Mismatch
from ckptscope.snapshots.folder import Folder
from ckptscope.snapshots.formats import Chunk
from ckptscope.snapshots.progress import Progress, threads, watching
from ckptscope.snapshots.record import Record

_MEND = "Copy the store again, or save the snapshot anew."
_LOST_THE_PID = ("Can't fork for", "Unable to create a thread")  # as CRIU says it


class Replica(NamedTuple):
    """A started snapshot."""

    pid: int  # of its root, as the caller sees it
    ports: dict[int, int]  # the port that it has in place of each of the snapshot's
    log: str  # the file that gets its stdout and stderr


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
    chunks = upkeep.chunks_of(place, found)
    if chunks:
        formats.check_key(folder.key)
    for chunk in chunks:
        with suppress(OSError):
            if os.stat(f"{folder.chunks}/{chunk.name}").st_size == chunk.file_bytes:
                continue
        formats.check_chunk(folder.chunks, chunk)  # says what is wrong
    return chunks


def _check_needs(needs: Sequence[record.File], progress: Progress) -> None:
    step = "Checking the program's files"
    changes = [*checksums.changes(Path("/"), needs, step, progress, trust_times=True)]
    if changes:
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
                fd = os.open(f"{folder.chunks}/{chunk.name}", os.O_RDONLY | os.O_NONBLOCK)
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


def _open_log(stack: ExitStack, name: str, path: str | os.PathLike[str] | None) -> tuple[int, str]:
    if path is None:
        os.makedirs(logs := folders.state_folder("logs"), 0o700, exist_ok=True)
        path = os.path.join(logs, f"{name}.log")
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY, 0o600)
    stack.callback(os.close, fd)
    return fd, os.path.abspath(path)


def _provide(stack: ExitStack, place: Path, found: Record, log: int) -> dict[str, int]:
    """Return the descriptors that the replica gets, by the paths that they stand for."""
    ends = os.pipe()
    # Its stdin is its own writer, so it stays silent and never ends.
    provided = {images.INPUT: os.open(f"/proc/self/fd/{ends[0]}", os.O_RDWR)}
    for fd in (*ends, provided[images.INPUT]):
        stack.callback(os.close, fd)
    for path, part in found.shared.items():
        copy = stack.enter_context(tempfile.TemporaryFile(dir="/dev/shm"))  # noqa: SIM115
        with formats.open_stored(place / part) as content:
            shutil.copyfileobj(content, copy)
        copy.flush()
        copy.seek(0)
        provided[path] = copy.fileno()
    for path in found.logs:
        if not os.path.exists(path):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    return provided | {images.LOG: log}


class _Plan(NamedTuple):
    """What CRIU needs to restore one replica."""

    criu: str
    view: Path  # a folder with links to the snapshot's images, but for `files`
    files: Image
    ports: dict[int, int]
    paths: dict[str, str]  # of the files that take the place of others
    provided: dict[str, int]


def _lay_out(work: Path, place: Path, found: Record) -> Path:
    (view := work / "images").mkdir()
    for part in found.parts:
        if part.path != FILES:
            (view / part.path).symlink_to(place / part.path)
    return view


@contextmanager
def _restored(plan: _Plan, new_pids: bool) -> Iterator[dict[int, int]]:
    """Give the pid that each process has here. They all die if the block, or we, fail."""
    restore = program.Restore(plan.criu, plan.view, plan.view.parent, plan.provided, new_pids)
    with Guardian(program.abandon, restore.pid, restore.started):
        try:
            ends = ports.for_connections(plan.files, plan.ports)
            namespace = restore.pid_namespace
            files = images.for_replica(plan.files, plan.ports, ends, plan.paths, namespace)
            plan.files.write(files, plan.view / FILES)
            restore.finish()
            below = procfs.descendants(restore.pid)
            yield {tree.own_pid(pid): pid for pid in below}
        except BaseException:
            restore.cancel()
            program.abandon(restore.pid, restore.started)
            raise


def _restore(stack: ExitStack, plan: _Plan) -> dict[int, int]:
    """The processes get their old pids if those are free, and otherwise a namespace for them."""
    if not any(os.path.exists(f"/proc/{tid}") for tid in images.thread_ids(plan.view)):
        try:
            return stack.enter_context(_restored(plan, new_pids=False))
        except CriuFailed as error:
            if not any(words in str(error) for words in _LOST_THE_PID):
                raise
    return stack.enter_context(_restored(plan, new_pids=True))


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
        if not (place := folder.place_of(name)).exists():
            raise folder.not_found(name)
        stack.callback(os.close, opened := os.open(place, os.O_RDONLY | os.O_DIRECTORY))
        for path in (folder.snapshots, place):
            folder.check_ours(path)
        found, criu = record.read(place), program.find()
        chunks = _check_stored(folder, place, found, progress)
        is_prefetched = _fits_in_cache(chunks)
        stack.enter_context(_reading_ahead(folder, chunks if is_prefetched else ()))
        stack.enter_context(nvml.kept_open())
        moves = machine.check(found.machine, wishes.device_map)
        shims = old_shims.stand_ins(place, found)
        _check_needs([need for need in found.needs if need.path not in shims], progress)
        files = Image(place / FILES)
        chosen = ports.choose(files, wishes.ports)
        ports.check_socket_names(files)

        log, log_path = _open_log(stack, name, wishes.log)
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptscope-")))
        view, provided = _lay_out(work, place, found), _provide(stack, place, found, log)
        with watching("Restoring the processes", lambda: 0, progress):
            here = _restore(stack, _Plan(criu, view, files, chosen, shims, provided))
        if not place.exists() or not os.path.samestat(place.stat(), os.fstat(opened)):
            raise Busy("It was replaced or removed while CRIU read it. Try again.")
        if not {found.pid, *(member.pid for member in found.members)} <= here.keys():
            raise Error(f"It exited as soon as it was restored. Its output is in {log_path}.")
        pids = [here[member.pid] for member in found.members]
        for member in found.members:
            if member.manifest:
                store.rehome(here[member.pid], str(folder.path), is_prefetched)
        with watching("Loading GPU memory", lambda: tree.bytes_moved(pids, "rchar"), progress):
            _resume(pids, moves, wishes.wait)
        return Replica(here[found.pid], chosen, log_path)


def start(folder: Folder, name: str, wishes: Wishes, progress: Progress) -> Replica:
    """Return a replica that runs on the GPU. If that fails, no process of it is left."""
    try:
        return _start(folder, name, wishes, progress)
    except Error as error:
        if not isinstance(error, UsageError) and error.code != "not_found":
            mend = f" {_MEND}" if isinstance(error, Damaged) else ""
            error.args = (f"Cannot start {name}. {error}{mend}",)
        raise
