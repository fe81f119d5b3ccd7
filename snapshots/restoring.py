"""Have CRIU bring a snapshot's processes back, sealed from the original and other replicas."""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.coordination.guardian import Guardian
from ckptscope.checkpoint.host import namespaces, procfs
from ckptscope.snapshots import mounts, own_files, ports, routes, scratch
from ckptscope.snapshots.criu import bulk, images, program
from ckptscope.snapshots.criu.fields import FILES
from ckptscope.snapshots.criu.wire import CriuImage
from ckptscope.snapshots.errors import CriuFailed, NoNamespace
from ckptscope.store import formats
from ckptscope.store.progress import Steps, ignore, watching
from ckptscope.store.record import SnapshotRecord

_LOST_THE_PID = ("Can't fork for", "Unable to create a thread")  # as CRIU says it
# A trial must not wait for the original's locks, or put data into its named pipes.
_NOT_FOR_TRIALS = ("filelocks.img", "fifo-data.img")


class ReplicaPlan(NamedTuple):
    """What makes one replica differ from its snapshot."""

    criu: str
    place: Path
    found: SnapshotRecord
    files: CriuImage
    replica_id: str
    ports: dict[int, int]
    names: dict[bytes, bytes]  # of Unix sockets, the new by the old
    paths: dict[str, str]  # of the files that take the place of others
    takes_over: bool  # it gets the files that its program wrote to, and not copies
    log: str
    is_trial: bool = False  # it is killed before any of it runs


def _nameless_copy(stack: ExitStack, part: Path) -> int:
    copy = stack.enter_context(tempfile.TemporaryFile(dir=mounts.SHARED_MEMORY))  # noqa: SIM115
    with formats.open_stored(part) as content:
        shutil.copyfileobj(content, copy)
    copy.flush()
    copy.seek(0)
    return copy.fileno()


def _streams(stack: ExitStack, log: str) -> dict[str, int]:
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY, 0o600)
    stack.callback(os.close, output)
    ends = os.pipe()
    # Its stdin is its own writer, so it stays silent and never ends.
    source = os.open(f"/proc/self/fd/{ends[0]}", os.O_RDWR)
    for fd in (*ends, source):
        stack.callback(os.close, fd)
    return {images.LOG: output, images.INPUT: source}


def _write_for_all(path: str, content: bytes) -> None:
    Path(path).write_bytes(content)
    os.chmod(path, 0o644)


def _seal(plan: ReplicaPlan) -> None:
    found = plan.found
    mounts.renew_shared_memory({*found.logs, *(need.path for need in found.needs)})
    _write_for_all(mounts.MARK, f"{plan.replica_id}\n".encode())
    has_table = any(part.path == routes.PART for part in found.parts)
    earlier = (plan.place / routes.PART).read_bytes() if has_table else b""
    if (moves := ports.routes_for(plan.files, plan.ports, plan.names)) or earlier:
        _write_for_all(routes.PATH, routes.encode(earlier, moves))
    sockets = images.socket_names(plan.files)
    for number, old in enumerate(sockets[name].path for name in plan.names):
        # A dead socket hides the name, so that the replica cannot remove another one's.
        if os.path.exists(old):
            os.mknod(dead := f"{mounts.MARK}-dead-{number}", stat.S_IFSOCK | 0o666)
            with suppress(FileNotFoundError):
                mounts.cover(old, dead)


def _provide_own(stack: ExitStack, plan: ReplicaPlan, is_sealed: bool) -> Iterator[tuple[str, int]]:
    """Put the replica's own files in place. Without mounts, yield descriptors for nameless ones."""
    for file in plan.found.own:
        part, is_in_memory = plan.place / file.part, own_files.is_in_memory(file)
        if plan.takes_over and not is_in_memory:
            if not os.path.lexists(file.path):
                own_files.make(file.path, file, part)
        elif not is_sealed:
            yield file.path, _nameless_copy(stack, part)
        elif is_in_memory:
            own_files.make(file.path, file, part)
        else:
            with suppress(FileExistsError):
                own_files.make(file.path, file, None)  # there must be something to cover
            own_files.make(copy := f"{mounts.MARK}-{plan.replica_id}-{file.part}", file, part)
            mounts.cover(file.path, copy)


def _begin(plan: ReplicaPlan, view: Path, new_pids: bool, is_sealed: bool) -> program.Restore:
    """Its files are opened in its own namespace, or CRIU could not save it in its turn."""
    with ExitStack() as stack:
        provided = _streams(stack, plan.log)
        for path in plan.found.logs:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        if is_sealed:
            _seal(plan)
        provided |= dict(_provide_own(stack, plan, is_sealed))
        for path, part in plan.found.shared.items():
            provided[path] = _nameless_copy(stack, plan.place / part)
        return program.Restore(plan.criu, view, view.parent, provided, new_pids)


def _lay_out(stack: ExitStack, plan: ReplicaPlan, fills: bool) -> Path:
    """Return a folder with links to the snapshot's images, but for those that a replica changes."""
    work = stack.enter_context(scratch.folder())
    stack.enter_context(Guardian("shutil:rmtree", str(work), True))
    (view := work / "images").mkdir()
    links = {part.path: part.path for part in plan.found.parts}
    if fills:
        links |= {
            name.removeprefix(bulk.REST): name for name in links if name.startswith(bulk.REST)
        }
    for name, part in links.items():
        if name != FILES and not (plan.is_trial and name in _NOT_FOR_TRIALS):
            os.symlink(f"{plan.place}/{part}", f"{view}/{name}")
    return view


@contextmanager
def _restored(
    plan: ReplicaPlan, new_pids: bool, fills: bool, meanwhile: Callable[[], object], steps: Steps
) -> Iterator[dict[int, int]]:
    """Give the pid that each process has here. They all die if the block, or we, fail."""
    with ExitStack() as stack:
        view = _lay_out(stack, plan, fills)
        restore = mounts.apart(lambda is_sealed: _begin(plan, view, new_pids, is_sealed))
        stack.enter_context(Guardian(program.abandon, restore.pid, restore.started))
        try:
            ends = ports.for_connections(plan.files, plan.ports)
            changes = images.Changes(plan.ports, ends, plan.names, plan.paths)
            files = images.for_replica(plan.files, changes, restore.pid_namespace)
            plan.files.write(files, view / FILES)
            restore.begin()
            steps.end("prepare")
            meanwhile()
            steps.end("check")
            with watching("Restoring the processes", lambda: 0, steps.progress):
                restore.await_pause()
            here = {namespaces.own_pid(pid): pid for pid in procfs.descendants(restore.pid)}
            steps.end("criu")
            if fills:
                bulk.fill(plan.place, here, steps.progress)
                steps.end("memory")
            if not plan.is_trial:
                restore.resume()
                restore.close()
                steps.end("criu")
            yield here
        except BaseException:
            restore.close()
            program.abandon(restore.pid, restore.started)
            raise
        if plan.is_trial:
            restore.close()
            program.abandon(restore.pid, restore.started)


def restore(
    stack: ExitStack, plan: ReplicaPlan, meanwhile: Callable[[], object], steps: Steps
) -> dict[int, int]:
    """Return the pid that each process has here. They die if `stack` closes with an error.

    They get their old pids if those are free, and otherwise a namespace for them. `meanwhile` is
    called while CRIU works, and none of them runs before it has returned.
    """
    fills = any(part.path == bulk.PART for part in plan.found.parts)
    taken = (os.path.exists(f"/proc/{tid}") for tid in images.thread_ids(plan.place))
    new_pids = plan.is_trial or any(taken)
    while True:
        try:
            return stack.enter_context(_restored(plan, new_pids, fills, meanwhile, steps))
        except bulk.Unfilled:
            fills = False
        except CriuFailed as error:
            if new_pids or not any(words in str(error) for words in _LOST_THE_PID):
                raise
            new_pids = True


def try_out(criu: str, place: Path, found: SnapshotRecord) -> None:
    """Restore the processes beside the original, and kill them before they run.

    Raises `CriuFailed` if they cannot be restored, and `NoNamespace` if that cannot be tried.
    """
    if not mounts.are_allowed():
        raise NoNamespace("We may not make a mount namespace.")
    with ExitStack() as stack:
        files, trial_id = CriuImage(place / FILES), os.urandom(8).hex()
        free = ports.choose(stack, files, dict.fromkeys(found.ports, 0), can_move=True)
        names = ports.new_names(images.socket_names(files), trial_id)
        plan = ReplicaPlan(
            criu, place, found, files, trial_id, free, names, {}, False, os.devnull, True
        )
        restore(stack, plan, lambda: None, Steps(ignore))
