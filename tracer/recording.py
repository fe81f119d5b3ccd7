"""A recording in progress: the private folders that shims write into, until it is a capture."""

import fcntl
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ckptscope.checkpoint.coordination.hold import holding
from ckptscope.checkpoint.host import procfs, target_files
from ckptscope.checkpoint.host.namespaces import clock_ahead_ns
from ckptscope.checkpoint.shim import orders
from ckptscope.checkpoint.shim.attach import ensure_shim, shim_status
from ckptscope.checkpoint.shim.loans import Loans
from ckptscope.errors import Error
from ckptscope.files import CAPTURE, check_output, is_stream
from ckptscope.nvheaders import tables
from ckptscope.tracer import host, segments, sizes
from ckptscope.tracer.capture.meta import Meta

STOP = orders.settings({"CKPTSCOPE_RECORD": "", "CKPTSCOPE_STACKS": "0"})  # ends a recording
_OWNER_FILE = "owner"


@dataclass
class Recording:
    meta: Meta  # may be added to until the recording ends
    files: Mapping[str, bytes]  # what each of its folders starts with
    since_ns: int
    folders: list[Path] = field(default_factory=list)
    borrowed: list[Path] = field(default_factory=list)  # another recording's, which goes on
    worth_keeping: bool = False  # even if it then fails
    program_failed: bool = False  # so a capture with no calls is not worth an older one
    is_stream: bool = False  # the output cannot be read back
    calls: int = 0  # once it has ended
    written: bool = False  # likewise

    @property
    def settings(self) -> dict[str, str]:
        return {"CKPTSCOPE_RECORD": str(self.folders[0])}


def _is_worth_writing(recording: Recording, output: Path, failed: bool) -> bool:
    """An early failure must not replace an earlier capture with one that shows nothing."""
    if failed and not recording.worth_keeping:
        return False
    replaces = not recording.is_stream and output.is_file() and output.stat().st_size > 0
    return not (recording.program_failed and replaces) or segments.has_calls(recording.folders)


def _save(recording: Recording, output: Path, failed: bool) -> None:
    folders = list(dict.fromkeys(recording.folders + recording.borrowed))
    if _is_worth_writing(recording, output, failed):
        try:
            recording.calls = segments.merge(folders, output, recording.meta, recording.since_ns)
        except OSError as error:
            raise Error(
                f"Cannot write {output}: {error.strerror}. The recording is kept; "
                f"save it with `ckptscope import {folders[0].resolve()} -o CAPTURE`."
            ) from None
        recording.written = True
    for folder in recording.folders:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _recording(output: Path, command: Sequence[str]) -> Iterator[Recording]:
    """Whatever happens in the block, what was recorded until then is kept."""
    check_output(output, kind=CAPTURE)
    meta = host.describe() | {"command": list(command), "clean": True, "ended": "it was complete"}
    table = tables.select(meta.get("driver"))
    meta["sizes_from"] = table.version
    files = {sizes.FILE_NAME: sizes.pack(table), segments.META_FILE: json.dumps(meta).encode()}
    recording = Recording(meta, files, time.monotonic_ns(), is_stream=is_stream(output))
    try:
        yield recording
    except BaseException as error:
        recording.meta |= {"clean": False, "ended": str(error).rstrip(".") or "it was interrupted"}
        _save(recording, output, failed=True)
        raise
    _save(recording, output, failed=False)


def _folder_beside(output: Path, recording: Recording) -> Path:
    parent = Path(tempfile.gettempdir()) if recording.is_stream else output.resolve().parent
    folder = Path(tempfile.mkdtemp(prefix=f"{output.name[:100]}.parts-", dir=parent))
    recording.folders.append(folder)
    for name, content in recording.files.items():
        (folder / name).write_bytes(content)
    return folder


def _take_ownership(folder: Path, handles: ExitStack) -> None:
    """Show, for as long as we live, that somebody is going to collect this recording."""
    fd = os.open(folder / _OWNER_FILE, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    handles.callback(os.close, fd)
    fcntl.flock(fd, fcntl.LOCK_EX)


def _is_abandoned(folder: Path, handles: ExitStack) -> bool:
    try:
        fd = os.open(folder / _OWNER_FILE, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        handles.callback(os.close, fd)
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # its owner lives, or it was made without one
        return False
    return True


@contextmanager
def for_launch(output: Path, command: Sequence[str]) -> Iterator[Recording]:
    """Record a program that the block starts with the recording's `settings`."""
    with ExitStack() as handles, _recording(output, command) as recording:
        _take_ownership(_folder_beside(output, recording), handles)
        yield recording


def _borrow(pid: int, recording: Recording, handles: ExitStack) -> bool:
    """A process that somebody is recording already stays so, and we read along."""
    status = ensure_shim(pid)
    with suppress(OSError):
        if status.record_folder and not status.record_errno:
            folder = target_files.open_folder(pid, status.record_folder, handles)
            if _is_abandoned(folder, handles):
                return False
            if not any(map(folder.samefile, recording.borrowed)):
                recording.borrowed.append(folder)
            return True
    return False


def _start(pid: int, recording: Recording, output: Path, handles: ExitStack) -> None:
    if target_files.sees_our_files(pid):
        theirs = str(ours := _folder_beside(output, recording))
    else:
        ours, theirs = target_files.new_folder(pid, recording.files, handles)
        recording.folders.append(ours)
    _take_ownership(ours, handles)
    if ahead_ns := clock_ahead_ns(pid, "monotonic"):
        with open(ours / segments.CLOCK_FILE, "x") as clock:
            clock.write(str(ahead_ns))
    started = shim_status(pid, orders.Order("CKPTSCOPE_RECORD", theirs))
    if started.record_errno or started.record_folder != theirs:
        raise Error(
            f"Process {pid} cannot record into {theirs}: "
            f"{os.strerror(started.record_errno) if started.record_errno else 'too long a path'}. "
            "Choose an output in a folder that it can write to."
        )


@contextmanager
def of_processes(pids: Sequence[int], output: Path, stacks: bool = False) -> Iterator[Recording]:
    """Record running processes during the block. Those that lack the shim get it.

    They stop recording when the block ends, or when this process is killed.
    """
    with (
        ExitStack() as handles,
        _recording(output, procfs.command_line(pids[0])) as recording,
        Loans() as loans,
    ):
        for pid in pids:
            with holding([pid]):
                # A borrowed recording may want stacks too, so there they stay on.
                if not _borrow(pid, recording, handles):
                    loans.add(pid, *STOP)
                    _start(pid, recording, output, handles)
                if stacks:
                    shim_status(pid, orders.Order("CKPTSCOPE_STACKS", "1"))
        recording.worth_keeping = True
        yield recording
