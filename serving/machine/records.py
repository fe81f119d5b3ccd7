"""The folder in which a gateway notes its servers, so that the next one finds them after a kill."""

import fcntl
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.host.folders import state_folder
from ckptscope.errors import Error
from ckptscope.files import replacing

_VERSION = 1
_MOST_PER_MACHINE = 64


class Record(NamedTuple):
    """One server's process."""

    model: str
    fingerprint: str
    pid: int
    started: int  # in clock ticks since the boot
    boot: str
    port: int
    gpus: list[str]  # their UUIDs
    ready: bool = False
    size: int | None = None
    pins: list[str] | None = None  # of its images, when it was last in the store

    @property
    def is_alive(self) -> bool:
        found = procfs.stat(self.pid)
        return bool(found and found.started == self.started and found.state not in "ZX")


def boot() -> str:
    """Name the span in which a pid and its start time mean one process."""
    return f"{procfs.read('/proc/sys/kernel/random/boot_id').strip()}/{procfs.pid_namespace()}"


class Records:
    """The folder for one configuration file, held by one gateway at a time.

    With `shared`, as for several cluster nodes on one machine, the first free one is taken.
    """

    def __init__(self, config: Path, shared: bool = False) -> None:
        digest = hashlib.sha256(os.fsencode(config)).hexdigest()[:12]
        for slot in range(_MOST_PER_MACHINE if shared else 1):
            self.folder = Path(state_folder("serve"), f"{digest}-{slot}")
            try:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                self._lock = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            except OSError as error:
                raise Error(
                    f"Cannot keep the servers' records in {self.folder}: {error.strerror}. "
                    "Set XDG_STATE_HOME to a folder that you may write in."
                ) from None
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                os.close(self._lock)
        raise Error(f"{config} is being served already. Stop that gateway first.")

    def close(self) -> None:
        os.close(self._lock)

    def left_behind(self) -> list[Record]:
        """Return the records of an earlier gateway whose processes may still be there."""
        found = []
        for path in sorted(self.folder.glob("*.json")):
            try:
                fields = json.loads(path.read_bytes())
                if (version := fields.pop("version")) != _VERSION:
                    raise Error(
                        f"{path} has version {version}, which a newer ckptscope wrote. Use that "
                        "one, or stop the server that the file names and remove it."
                    )
                record = Record(**fields)
            except (ValueError, TypeError, KeyError, AttributeError):
                record = None  # cut short by a power failure, which its process did not outlive
            if record and record.boot == boot():
                found.append(record)
            else:
                path.unlink()
        return found

    def write(self, record: Record) -> None:
        with replacing(self.folder / f"{record.pid}.json") as file:
            file.write(json.dumps({"version": _VERSION, **record._asdict()}).encode())

    def remove(self, record: Record) -> None:
        (self.folder / f"{record.pid}.json").unlink(missing_ok=True)
