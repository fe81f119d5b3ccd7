"""Finding the servers of gateways that were killed, so that none stays on a GPU for good."""

import os
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path

from ckptscope.checkpoint.host import procfs
from ckptscope.errors import Error
from ckptscope.serving.config import Model
from ckptscope.serving.machine import process
from ckptscope.serving.machine.logs import Logs
from ckptscope.serving.machine.records import Records, ServerRecord, boot


def _file_name(record: ServerRecord) -> str:
    return Model(record.model, ()).file_name


def with_log(record: ServerRecord, folder: Path) -> ServerRecord:
    """Return the record with its log named, which version 1 leaves out."""
    return record._replace(log=record.log or str(folder / f"{_file_name(record)}.log"))


def _signs() -> dict[tuple[str, str], int]:
    """Every log and mark that a process of ours has, each with the first process that has it."""
    signs: dict[tuple[str, str], int] = {}
    for pid in procfs.numbered("/proc"):
        with suppress(OSError):
            if pid == os.getpid() or os.stat(f"/proc/{pid}").st_uid != os.geteuid():
                continue
            for output in process.outputs(pid):
                if "/ckptscope/serve/" in output and output.endswith(".log"):
                    signs.setdefault(("log", output), pid)
            if mark := procfs.variable(pid, process.MARK):
                signs.setdefault(("mark", mark), pid)
    return signs


def _in_folder(records: Records, signs: dict[tuple[str, str], int]) -> list[ServerRecord]:
    """Its records, and one made up for each server that was killed before it could have one."""
    found = [with_log(record, records.folder) for record in records.left_behind()]
    known = {sign for record in found for sign in (record.log, record.mark)}
    strays: dict[int, ServerRecord] = {}
    for (kind, sign), pid in signs.items():
        if Path(sign).parent == records.folder and sign not in known:
            stray = strays.get(pid) or ServerRecord(
                "", "", pid, procfs.start_time(pid) or 0, boot(), 0, []
            )
            strays[pid] = stray._replace(log=sign) if kind == "log" else stray._replace(mark=sign)
    recorded = {record.pid for record in found}
    return found + [stray for pid, stray in strays.items() if pid not in recorded]


def _move_here(record: ServerRecord, theirs: Records, ours: Records, logs: Logs) -> ServerRecord:
    """Its log comes along. One that cannot be moved would confuse a gateway that uses the folder
    again, so that server is only cleared."""
    if record.model:
        log = logs.take(_file_name(record))
        try:
            os.rename(record.log or "", log)
            record = record._replace(log=str(log))
        except OSError:
            logs.release(log)
            record = record._replace(ready=False)
        ours.write(record)
        theirs.remove(record)
    return record


def find(ours: Records, logs: Logs, uuids: Collection[str], shared: bool) -> list[ServerRecord]:
    """Return what earlier gateways left in our folder, and in those that they have abandoned.

    Those are the folders beside ours, as when the file has moved, and the folders of our own file
    under another XDG_STATE_HOME. One whose servers all use other GPUs is left for its own gateway.
    With `shared`, the folders of our file beside ours are for other nodes.
    """
    signs, stem = _signs(), ours.folder.name.rpartition("-")[0]
    found = _in_folder(ours, signs)
    for record in found:
        logs.take("", record.log or os.devnull)
    beside = {path.parent for path in ours.folder.parent.glob("*/lock")}
    of_our_file = {Path(sign).parent for _, sign in signs if f"/{stem}-" in sign}
    for folder in sorted((beside | of_our_file) - {ours.folder}):
        if shared and folder.name.startswith(stem):
            continue
        with suppress(Error, OSError):
            if theirs := Records.if_free(folder):
                with closing(theirs):
                    left = _in_folder(theirs, signs)
                    used = {uuid for record in left for uuid in record.gpus}
                    if not used or not used.isdisjoint(uuids):
                        found += [_move_here(record, theirs, ours, logs) for record in left]
    return found
