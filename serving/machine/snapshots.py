"""A model's snapshot in the store, from which any machine that shares the store can start it."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ckptscope.errors import Error
from ckptscope.serving.config import Model
from ckptscope.snapshots.store import Store


class Saved:
    """Its name has the model's fingerprint, so that a changed command never meets an old snapshot,
    and ends with the port that was `${PORT}`, since the server may listen on others too."""

    def __init__(self, folder: str, model: Model) -> None:
        self._store = Store(folder)
        self._prefix = f"{model.file_name}-{model.fingerprint}-"

    def save(self, pid: int, port: int) -> None:
        """Save the server and leave it running. Earlier snapshots, which did not start, go."""
        earlier = {*self._names()} - {f"{self._prefix}{port}"}
        self._store.save(f"{self._prefix}{port}", pid, replace=True)
        with suppress(Error):
            if earlier:
                self._store.remove(*earlier, wait=0)

    def start(self, port: int, uuids: Sequence[str], log: Path) -> int | None:
        """Start a server from it on those GPUs and return its pid, or None if there is none yet."""
        if not (found := self._names()):
            return None
        name, gpus = found.popitem()
        moves = dict(zip(gpus, uuids, strict=False)) if {*gpus} != {*uuids} else None
        ports = {int(name.removeprefix(self._prefix)): port}
        return self._store.start(name, ports=ports, log=log, device_map=moves).pid

    def _names(self) -> dict[str, tuple[str, ...]]:
        """The model's snapshots, the newest last, each with its GPUs."""
        found = self._store.snapshots() if os.path.isdir(self._store.folder) else []
        return {
            each.name: each.gpus
            for each in sorted(found, key=lambda each: each.created)
            if re.fullmatch(f"{self._prefix}[0-9]+", each.name)
        }


def sweep(folder: str, pins: Collection[str] = ()) -> None:
    """Free what nothing needs, having removed those pins of a server that has ended.

    The pins of other processes that have exited stay, since CRIU may have dumped them.
    """
    with suppress(Error, OSError):
        store = Store(folder)
        store.remove(*(pin.name for pin in store.pins() if pin.name in pins), wait=0)
