"""Save a process tree: its GPU memory to the store's chunks, and the rest with CRIU."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.admission import hostroom, needs
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.errors import NoRoom, NotAllowed, Refused
from ckptscope.checkpoint.host import killing, nvml, procfs
from ckptscope.checkpoint.shim import channel, store
from ckptscope.checkpoint.shim.status import DISK_FULL
from ckptscope.checkpoint.transition import operations
from ckptscope.checkpoint.transition.member import Member
from ckptscope.checkpoint.transition.requests import Suspend
from ckptscope.checkpoint.transition.roster import Roster
from ckptscope.checkpoint.transition.runner import Transition
from ckptscope.errors import Error
from ckptscope.snapshots import carried, dumping, inputs, machine, own_files, restoring, tree
from ckptscope.snapshots.criu import bulk, images, program
from ckptscope.snapshots.criu.fields import FILES
from ckptscope.snapshots.criu.wire import CriuImage
from ckptscope.snapshots.errors import CriuFailed, NoNamespace
from ckptscope.store import checksums, collecting, pins, record
from ckptscope.store.folder import Folder
from ckptscope.store.progress import Progress, watching
from ckptscope.store.record import SavedProcess, SnapshotRecord
from ckptscope.text import printable, size


class SaveOptions(NamedTuple):
    stop: bool
    replace: bool
    timeout_ms: int
    watch: inputs.Watch | None


def _can_store(pid: int) -> bool:
    shim = channel.ask(pid)
    if shim and shim.record_folder:
        raise Refused(f"Cannot save {pid} while it is being traced. Stop the trace first.")
    return shim is not None


def _folder_bytes(path: Path) -> int:
    with suppress(OSError):
        return sum(file.stat().st_size for file in path.iterdir())
    return 0


def _member(folder: Folder, pid: int, pin: str, draft: Path, need: needs.Need) -> SavedProcess:
    if not pin:
        return SavedProcess(pid, "", has_image=not need.empty)
    member = SavedProcess(pid, f"manifest-{pid}")
    shutil.copyfile(folder.images / pin, draft / member.manifest)
    return member


def _needs(clients: Sequence[Client]) -> dict[int, needs.Need]:
    gpus = nvml.gpus()
    return {client.pid: needs.of(client, gpus) for client in clients}


def _needed_files(draft: Path, held: own_files.Survey) -> dict[str, os.stat_result]:
    paths = sorted(images.needed_files(draft) - {*held.shared, *(file.path for file in held.own)})
    return {
        p: os.stat(p) for p in paths if not p.startswith(own_files.NOT_FILES) and os.path.isfile(p)
    }


def _with_checksums(needed: dict[str, os.stat_result], progress: Progress) -> list[record.File]:
    """The files are read once the program runs again, so it may have changed one by then."""
    files = checksums.describe(Path("/"), [*needed], "Reading the program's files", progress)
    for path, then in needed.items():
        if ((now := os.stat(path)).st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise Refused(
                f"{printable(path)} keeps changing while the program has it open, so the snapshot "
                "could never be started. Have it close that file, or only append to it; or stop "
                "the program with the save.",
                options=["stop"],
            )
    return files


def _put_on_disk(
    transition: Transition, stored: Sequence[Member], progress: Progress
) -> dict[int, str]:
    """Take the processes off the GPU. Return the names of their pins, by pid."""
    pids = [member.pid for member in transition.members]
    with watching("Storing GPU memory", lambda: tree.bytes_moved(pids, "wchar"), progress):
        operations.carry_out(transition, Suspend())
    found = {each.pid: store.status(each.pid) for each in stored}
    return {pid: each.image for pid, each in found.items() if each and each.image}


def _completed(
    found: SnapshotRecord, draft: Path, dump: dumping.Dump, progress: Progress
) -> SnapshotRecord:
    """Add what is in the draft to the record."""
    bulk.set_apart(draft)
    logs = {*images.loosen_logs(draft)} - {*dump.held.shared, *(f.path for f in dump.held.own)}
    return found._replace(
        ports=sorted({each.port for each in images.listeners(CriuImage(draft / FILES))}),
        parts=checksums.describe(draft, sorted(os.listdir(draft)), "Checksumming", progress),
        logs=sorted(logs),
        shared=dump.held.shared,
        own=dump.held.own,
        sole=dump.held.sole,
        follows_routes=dump.follows_routes,
    )


def _prove(
    criu: str, draft: Path, found: SnapshotRecord, stop: bool, progress: Progress
) -> list[str]:
    """Refuse a draft that CRIU cannot restore. Return a note if that could not be tried."""
    needed = sum(part.size for part in found.parts)
    if needed > min(hostroom.rooms(os.getpid()).values(), default=needed):
        problem = f"there is no room in RAM for a second copy of its {size(needed)}"
        if stop:
            raise NoRoom(
                f"Cannot try the snapshot before the program is stopped: {problem}. Nothing was "
                "changed. Free some memory, or save it without stopping it.",
            )
        return [f"It was not tried out, since {problem}."]
    try:
        with watching("Trying the snapshot", lambda: 0, progress):
            restoring.try_out(criu, draft, found)
    except NoNamespace:
        if stop:
            raise NotAllowed(
                "Cannot try the snapshot before the program is stopped: this machine lets us make "
                "no namespace for that. Nothing was changed. Save it without stopping it."
            ) from None
        return ["It was not tried out, since this machine lets us make no namespace for that."]
    except CriuFailed as error:
        error.args = (
            f"The snapshot would not start, so it was not kept, and the program goes on. {error}\n"
            f"`ckptscope doctor --pid {found.pid}` names what the program holds.",
        )
        raise
    return []


def _save(folder: Folder, name: str, root: int, options: SaveOptions, progress: Progress) -> None:
    criu = program.find()
    tree.check([root, *procfs.descendants(root)])
    taken_in = options.watch.finish(progress) if options.watch else None
    roster = Roster([Client(root)], tree=True)
    clients, pids = roster.look(), roster.pids
    with ExitStack() as stack:
        stack.enter_context(nvml.kept_open())
        transition = stack.enter_context(
            Transition(clients, "save", timeout_ms=options.timeout_ms, is_temporary=True)
        )
        stored = [member for member in transition.members if _can_store(member.pid)]
        transition.choose_store(stored, str(folder.path))
        folder.path.mkdir(0o700, exist_ok=True)
        stack.enter_context(folder.locked())
        draft = stack.enter_context(folder.draft())

        pinned = _put_on_disk(transition, stored, progress)
        need_of = _needs(clients)
        members = [_member(folder, pid, pinned.get(pid, ""), draft, need_of[pid]) for pid in pids]
        gpu_bytes = sum((Counter(need.held) for need in need_of.values()), Counter[str]())
        here, command = machine.describe(gpu_bytes), procfs.command_line(root)
        with (
            watching("Saving the processes", lambda: _folder_bytes(draft), progress),
            ExitStack() as quiet,
        ):
            for pid in pinned:
                quiet.enter_context(store.unwatched(pid))
            dump = dumping.dump(criu, root, draft, options.stop, **transition.delegate())
        roster.refuse_newcomers(transition.members)
        needed = _needed_files(draft, dump.held)
        carried.carry(root, needed, draft)
        if taken_in:
            (draft / inputs.PART).write_bytes(taken_in)
        if not options.stop:
            with watching("Resuming", lambda: tree.bytes_moved(pids, "rchar"), progress):
                transition.undo()
        files = _with_checksums(needed, progress)
        found = SnapshotRecord(
            int(time.time()), command, root, members, here, [], [], files, [], {}
        )
        found = _completed(found, draft, dump, progress)
        notes = _prove(criu, draft, found, options.stop, progress)
        found = found._replace(notes=[*dump.notes, *notes])
        (draft / record.FILE_NAME).write_bytes(record.encode(found))
        transition.check_cancelled()
        with watching("Waiting for the disk", lambda: 0, progress):
            folder.publish(draft, name, options.replace)

        if options.stop:
            killing.kill_trees([root])
            for pin in pinned.values():
                pins.release(folder, pin)
        elif transition.failures:
            failure = transition.failures[0]
            failure.args = (f"{name} was saved, but the program is not back. {failure}",)
            raise failure


def save(folder: Folder, name: str, pid: int, options: SaveOptions, progress: Progress) -> None:
    """Save the tree. If that fails, it is left as it was and the store keeps nothing of it."""
    existed = folder.place_of(name).exists()
    if existed and not options.replace:
        raise folder.taken(name)
    root = procfs.process_of(pid)
    is_tidy = False
    try:
        _save(folder, name, root, options, progress)
        is_tidy = not existed
    except OSError as error:
        kind = NoRoom if error.errno in DISK_FULL else Error
        remedy = "Make room there" if kind is NoRoom else "Fix that"
        raise kind(
            f"Cannot save {name} in {folder}: {printable(str(error))}. {remedy}, and try again."
        ) from None
    finally:
        if not is_tidy:
            with suppress(Error, OSError):
                folder.check_exists()
                collecting.collect(folder, patience_s=0)
