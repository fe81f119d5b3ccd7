"""The folder in which a gateway notes its servers, so that the next one finds them after a kill."""

import hashlib
import json
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.host import locks, procfs
from ckptscope.checkpoint.host.folders import state_folder
from ckptscope.errors import Error
from ckptscope.files import replacing

_VERSION = 2  # version 1 ends with `pins`
_MOST_PER_MACHINE = 64
_LOCK_PATIENCE_S = 0.5  # another gateway may be looking whether the folder is abandoned


class ServerRecord(NamedTuple):
    """One server's process, and all that is needed to stop it once its model is gone."""

    model: str
    fingerprint: str
    pid: int
    started: int  # in clock ticks since the boot
    boot: str
    port: int
    gpus: list[str]  # their UUIDs
    ready: bool = False
    size: int | None = None
    pins: list[str] | None = None  # the names or the owners of its images in the store
    store: str | None = None  # that has those pins
    log: str | None = None
    mark: str | None = None
    key: str | None = None  # that the server wants
    outside: Sequence[int] = ()  # what NVML calls its processes in a container
    stop_cmd: Sequence[str] = ()
    stop_timeout: float = 10
    cwd: str = "/"
    swaps: bool = True  # or else it has no shim, and leaves the GPU only by stopping

    @property
    def is_alive(self) -> bool:
        return procfs.is_alive(self.pid, self.started)


def boot() -> str:
    """Name the span in which a pid and its start time mean one process."""
    return f"{procfs.read('/proc/sys/kernel/random/boot_id').strip()}/{procfs.pid_namespace()}"


def digest(config: Path) -> str:
    """Return what the folders for that configuration file are named by."""
    return hashlib.sha256(os.fsencode(config)).hexdigest()[:12]


class Records:
    """A folder of records, held through the descriptor `lock` by one gateway at a time.

    A full or read-only disk does not stop the service: what cannot be written waits for `flush`.
    """

    def __init__(self, folder: Path, lock: int) -> None:
        self.folder, self.lock = folder, lock
        self.trouble: str | None = None  # why the folder is behind
        self._behind: dict[int, ServerRecord | None] = {}
        self._writing = threading.Lock()

    @classmethod
    def if_free(cls, folder: Path, patience_s: float = 0) -> "Records | None":
        """Take the folder, unless a gateway has it."""
        lock = os.open(folder / "lock", os.O_RDONLY | os.O_CREAT, 0o600)
        deadline = time.monotonic() + patience_s
        if locks.wait_for_lock(lock, lambda: time.monotonic() >= deadline):
            return cls(folder.resolve(), lock)
        os.close(lock)
        return None

    @classmethod
    def take(cls, config: Path, shared: bool = False) -> "Records":
        """Take the folder of that file, or with `shared` the first that is free, as several nodes
        of a cluster on one machine must."""
        for slot in range(_MOST_PER_MACHINE if shared else 1):
            folder = Path(state_folder("serve"), f"{digest(config)}-{slot}")
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if records := cls.if_free(folder, 0 if shared else _LOCK_PATIENCE_S):
                    return records
            except OSError as error:
                raise Error(
                    f"Cannot keep the servers' records in {folder}: {error.strerror}. "
                    "Set XDG_STATE_HOME to a folder that you may write in."
                ) from None
        raise Error(
            f"{config} is being served already. Stop that gateway first, or take over from it.",
            options=("take_over",),
        )

    def close(self) -> None:
        lock, self.lock = self.lock, -1
        if lock >= 0:
            os.close(lock)

    def left_behind(self) -> list[ServerRecord]:
        """Return the records of an earlier gateway whose processes may still be there."""
        found = []
        for path in sorted(self.folder.glob("*.json")):
            try:
                fields = json.loads(path.read_bytes())
                if (version := fields.pop("version")) not in (1, _VERSION):
                    raise Error(
                        f"{path} has version {version}, which a newer ckptscope wrote. Use that "
                        "one, or stop the server that the file names and remove it."
                    )
                record = ServerRecord(**fields)
            except (ValueError, TypeError, KeyError, AttributeError):
                record = None  # cut short by a power failure, which its process did not outlive
            if record and record.boot == boot():
                found.append(record)
            elif path.stem.isdecimal():
                self._change(int(path.stem), None)
        return [
            *(
                {record.pid: record for record in found} | {r.pid: r for r in self.unwritten()}
            ).values()
        ]

    def unwritten(self) -> list[ServerRecord]:
        """Return the records that the folder lacks, or has an older form of."""
        with self._writing:
            return [record for record in self._behind.values() if record]

    def write(self, record: ServerRecord) -> None:
        self._change(record.pid, record)

    def remove(self, record: ServerRecord) -> None:
        self._change(record.pid, None)
        self.remove_key_file(record.port)

    def key_file(self, port: int) -> Path:
        """Return where the server on that port may read its key while it starts."""
        return self.folder / f"{port}.key.yaml"

    def remove_key_file(self, port: int) -> None:
        with suppress(OSError):
            self.key_file(port).unlink()

    def flush(self) -> None:
        """Bring the folder up to date, as far as it can be written."""
        with self._writing:
            trouble = None
            for pid, record in list(self._behind.items()):
                try:
                    self._store(self.folder / f"{pid}.json", record)
                    del self._behind[pid]
                except (Error, OSError) as error:
                    trouble = getattr(error, "strerror", None) or str(error).rstrip(".")
            self.trouble = trouble

    def _change(self, pid: int, record: ServerRecord | None) -> None:
        with self._writing:
            self._behind[pid] = record
        self.flush()

    def _store(self, path: Path, record: ServerRecord | None) -> None:
        if record:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(json.dumps({"version": _VERSION, **record._asdict()}).encode())
        elif path.exists():
            path.unlink()
