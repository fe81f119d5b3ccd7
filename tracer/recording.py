"""A recording in progress: the private folders that shims write into, until it is a capture."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ckptscope.checkpoint.accelerator.attach import ensure_shim, shim_status
from ckptscope.checkpoint.driver import control
from ckptscope.checkpoint.errors import Unreachable
from ckptscope.checkpoint.host import procfs, target_files
from ckptscope.errors import Error
from ckptscope.files import check_output
from ckptscope.nvheaders import tables
from ckptscope.tracer import host, segments, sizes
from ckptscope.tracer.capture.meta import Meta


@dataclass
class Recording:
    meta: Meta  # may be added to until the recording ends
    files: Mapping[str, bytes]  # what each of its folders starts with
    since_ns: int
    folders: list[Path] = field(default_factory=list)
    borrowed: list[Path] = field(default_factory=list)  # another recording's, which goes on
    worth_keeping: bool = False  # even if it then fails
    calls: int = 0  # once it has ended

    @property
    def settings(self) -> dict[str, str]:
        return {"CKPTSCOPE_RECORD": str(self.folders[0])}


def _save(recording: Recording, output: Path, failed: bool) -> None:
    folders = list(dict.fromkeys(recording.folders + recording.borrowed))
    # An early failure must not replace an earlier capture with one that shows nothing.
    if not failed or recording.worth_keeping:
        try:
            recording.calls = segments.merge(folders, output, recording.meta, recording.since_ns)
        except OSError as error:
            raise Error(
                f"Cannot write {output}: {error.strerror}. The recording is kept; "
                f"save it with `ckptscope import {folders[0].resolve()} -o CAPTURE`."
            ) from None
    for folder in recording.folders:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _recording(output: Path, command: Sequence[str]) -> Iterator[Recording]:
    """Whatever happens in the block, what was recorded until then is kept."""
    check_output(output)
    meta = host.describe() | {"command": list(command), "clean": True, "ended": "it was complete"}
    table = tables.select(meta.get("driver"))
    meta["sizes_from"] = table.version
    files = {sizes.FILE_NAME: sizes.pack(table), segments.META_FILE: json.dumps(meta).encode()}
    recording = Recording(meta, files, time.monotonic_ns())
    try:
        yield recording
    except BaseException as error:
        recording.meta |= {"clean": False, "ended": str(error).rstrip(".") or "it was interrupted"}
        _save(recording, output, failed=True)
        raise
    _save(recording, output, failed=False)


def _folder_beside(output: Path, recording: Recording) -> Path:
    is_stream = output.exists() and not output.is_file()
    parent = Path(tempfile.gettempdir()) if is_stream else output.resolve().parent
    folder = Path(tempfile.mkdtemp(prefix=f"{output.name[:100]}.parts-", dir=parent))
    recording.folders.append(folder)
    for name, content in recording.files.items():
        (folder / name).write_bytes(content)
    return folder


@contextmanager
def for_launch(output: Path, command: Sequence[str]) -> Iterator[Recording]:
    """For a program that the block starts with the recording's `settings`."""
    with _recording(output, command) as recording:
        _folder_beside(output, recording)
        yield recording


def _borrow(pid: int, recording: Recording, handles: ExitStack) -> bool:
    """A process that is being recorded already stays so, and we read along."""
    status = ensure_shim(pid)
    with suppress(OSError):
        if status.record_folder and not status.record_errno:
            folder = target_files.open_folder(pid, status.record_folder, handles)
            if not any(map(folder.samefile, recording.borrowed)):
                recording.borrowed.append(folder)
            return True
    return False


def _start(pid: int, recording: Recording, output: Path, handles: ExitStack) -> None:
    if target_files.sees_our_files(pid):
        theirs = str(_folder_beside(output, recording))
    else:
        ours, theirs = target_files.new_folder(pid, recording.files, handles)
        recording.folders.append(ours)
    started = shim_status(pid, {"CKPTSCOPE_RECORD": theirs})
    if started.record_errno or started.record_folder != theirs:
        raise Error(
            f"Process {pid} cannot record into {theirs}: "
            f"{os.strerror(started.record_errno) if started.record_errno else 'too long a path'}. "
            "Choose an output in a folder that it can write to."
        )


def _stop(pid: int) -> None:
    with suppress(Unreachable):
        control.ask_shim(pid, {"CKPTSCOPE_RECORD": ""})


@contextmanager
def of_processes(pids: Sequence[int], output: Path) -> Iterator[Recording]:
    """For running processes. Those that lack the shim get it."""
    with (
        ExitStack() as handles,
        _recording(output, procfs.command_line(pids[0])) as recording,
        ExitStack() as started,
    ):
        for pid in pids:
            if not _borrow(pid, recording, handles):
                started.callback(_stop, pid)
                _start(pid, recording, output, handles)
        recording.worth_keeping = True
        yield recording
