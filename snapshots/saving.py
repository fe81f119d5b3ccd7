"""Save a process tree: its GPU memory to the store's chunks, and the rest with CRIU."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.admission import needs
from ckptscope.checkpoint.driver import control, service, store
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.checkpoint.transition.member import Member as Held
from ckptscope.checkpoint.transition.runner import Transition
from ckptscope.errors import Error
from ckptscope.snapshots import checksums, dumping, machine, old_shims, pins, record, tree, upkeep
from ckptscope.snapshots.criu import images, program
from ckptscope.snapshots.criu.fields import FILES
from ckptscope.snapshots.criu.wire import Image
from ckptscope.snapshots.folder import Folder
from ckptscope.snapshots.progress import Progress, watching
from ckptscope.snapshots.record import Member, Record
from ckptscope.text import printable

_NOT_FILES = ("/proc/", "/sys/")


class Wishes(NamedTuple):
    stop: bool
    replace: bool
    timeout_ms: int


def _can_store(pid: int) -> bool:
    shim = control.ask_shim(pid)
    if shim and shim.record_folder:
        raise Refused(f"Cannot save {pid} while it is being traced. Stop the trace first.")
    return bool(shim and store.parse(shim.fields))


def _folder_bytes(path: Path) -> int:
    with suppress(OSError):
        return sum(file.stat().st_size for file in path.iterdir())
    return 0


def _member(folder: Folder, pid: int, pin: str, draft: Path) -> Member:
    if not pin:
        return Member(pid, "")
    member = Member(pid, f"manifest-{pid}")
    shutil.copyfile(folder.images / pin, draft / member.manifest)
    return member


def _gpu_bytes(clients: Sequence[Client]) -> Counter[str]:
    gpus = nvml.gpus()
    return sum((Counter(needs.of(client, gpus).held) for client in clients), Counter())


def _needed_files(draft: Path, shared: dict[str, str]) -> dict[str, os.stat_result]:
    paths = sorted(images.needed_files(draft) - shared.keys())
    return {p: os.stat(p) for p in paths if not p.startswith(_NOT_FILES) and os.path.isfile(p)}


def _with_checksums(needed: dict[str, os.stat_result], progress: Progress) -> list[record.File]:
    """The files are read once the program runs again, so it may have changed one by then."""
    files = checksums.describe(Path("/"), [*needed], "Reading the program's files", progress)
    for path, then in needed.items():
        if ((now := os.stat(path)).st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise Refused(
                f"The program keeps changing {printable(path)}, which it has open, so the snapshot "
                "could never be started. Have it close that file, or only append to it; or stop "
                "the program with the save.",
                options=["stop"],
            )
    return files


def _put_on_disk(
    transition: Transition, stored: Sequence[Held], progress: Progress
) -> dict[int, str]:
    """Take the processes off the GPU. Return the names of their pins, by pid."""
    pids = [member.pid for member in transition.members]
    with watching("Storing GPU memory", lambda: tree.bytes_moved(pids, "wchar"), progress):
        transition.lock(transition.among(State.RUNNING))
        transition.check_cancelled()
        transition.checkpoint(transition.among(State.LOCKED, State.PARKED))
        transition.store(stored)
    transition.check_cancelled()
    found = {each.pid: store.status(each.pid) for each in stored}
    return {pid: each.image for pid, each in found.items() if each and each.image}


def _write_record(draft: Path, found: Record, progress: Progress) -> None:
    """Complete the record with what is in the draft."""
    logs = images.loosen_logs(draft)
    parts = checksums.describe(draft, sorted(os.listdir(draft)), "Checksumming", progress)
    ports = sorted({each.port for each in images.listeners(Image(draft / FILES))})
    complete = found._replace(ports=ports, parts=parts, logs=logs)
    (draft / record.FILE_NAME).write_bytes(record.encode(complete))


def _save(folder: Folder, name: str, root: int, wishes: Wishes, progress: Progress) -> None:
    criu = program.find()
    tree.check([root, *procfs.descendants(root)])
    pids = service.members([root], tree=True)
    clients = [Client(pid) for pid in pids]
    with ExitStack() as stack:
        stack.enter_context(nvml.kept_open())
        transition = stack.enter_context(Transition(clients, "save", timeout_ms=wishes.timeout_ms))
        stored = [member for member in transition.members if _can_store(member.pid)]
        transition.choose_store(stored, str(folder.path))
        folder.path.mkdir(0o700, exist_ok=True)
        stack.enter_context(folder.locked())
        draft = stack.enter_context(folder.draft())

        pinned = _put_on_disk(transition, stored, progress)
        members = [_member(folder, pid, pinned.get(pid, ""), draft) for pid in pids]
        here, command = machine.describe(_gpu_bytes(clients)), procfs.command_line(root)
        with watching("Saving the processes", lambda: _folder_bytes(draft), progress):
            shared = dumping.dump(criu, root, draft, wishes.stop, **transition.delegate())
        if {*service.members([root], tree=True)} != {*pids}:
            raise Refused(f"A process below {root} began to use CUDA meanwhile. Try again.")
        needed = _needed_files(draft, shared)
        old_shims.carry(needed, draft)
        if not wishes.stop:
            with watching("Resuming", lambda: tree.bytes_moved(pids, "rchar"), progress):
                transition.undo()
        files = _with_checksums(needed, progress)
        found = Record(int(time.time()), command, root, members, here, [], [], files, [], shared)
        _write_record(draft, found, progress)
        transition.check_cancelled()
        with watching("Waiting for the disk", lambda: 0, progress):
            folder.publish(draft, name, wishes.replace)

        if wishes.stop:
            program.kill([root, *procfs.descendants(root)])
            for pin in pinned.values():
                pins.release(folder, pin)
        elif transition.failures:
            failure = transition.failures[0]
            failure.args = (f"{name} was saved, but the program is not back. {failure}",)
            raise failure


def save(folder: Folder, name: str, pid: int, wishes: Wishes, progress: Progress) -> None:
    """Save the tree. If that fails, it is left as it was and the store keeps nothing of it."""
    existed = folder.place_of(name).exists()
    if existed and not wishes.replace:
        raise folder.taken(name)
    root = procfs.process_of(pid)
    is_tidy = False
    try:
        _save(folder, name, root, wishes, progress)
        is_tidy = not existed
    except OSError as error:
        kind = store.StoreFull if error.errno in store.FULL else store.StoreFailed
        remedy = "Make room there" if kind is store.StoreFull else "Fix that"
        raise kind(
            f"Cannot save {name} in {folder}: {printable(str(error))}. {remedy}, and try again."
        ) from None
    finally:
        if not is_tidy:
            with suppress(Error, OSError):
                folder.check_exists()
                upkeep.sweep(folder, patience_s=0)
