"""Take the shim's requests to drop the cache, and carry them out on the engine's own thread."""

from __future__ import annotations

import ctypes
import re
import threading
import time
from importlib import metadata
from typing import Any, Protocol

# An engine goes on for a few steps after its last answer.
BUSY_FOR_S = 0.2


class Engine(Protocol):
    """Only `wake` is called by another thread than the engine's own."""

    def obstacle(self) -> str | None:
        """Return why zeros in place of its emptied cache might change an answer."""

    def ranges(self) -> set[tuple[int, int]]:
        """Return the address and length of each of the cache's buffers."""

    def forget(self) -> bool:
        """Empty the prefix cache if no request uses any of it, and return whether it did."""

    def wake(self) -> None:
        """See that `Dropper.poll` is called soon."""


def find_shim() -> Any:
    """Return None in a process that does not have it."""
    shim = ctypes.CDLL(None)
    if not hasattr(shim, "ckptscope_dead"):
        return None
    shim.ckptscope_dead.argtypes = [ctypes.c_uint64, ctypes.c_uint64]
    shim.ckptscope_dead.restype = ctypes.c_uint64
    return shim


def is_understood(package: str, known: str) -> bool:
    """If the installed version is not the known one, leave that with the shim as our answer."""
    if not (shim := find_shim()):
        return False
    version = metadata.version(package)
    if re.fullmatch(re.escape(known) + r"(\.post\d+)?(\+.*)?", version):
        return True
    shim.ckptscope_answer_drop(f"the plugin knows {package} {known}, not {version}".encode())
    return False


class Dropper:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._shim = engine, find_shim()
        self._asked_at: float | None = None
        self._is_dead = False

    def start(self) -> bool:
        """Call this before the first request. Return whether the engine is to call the rest."""
        try:
            obstacle = self._engine.obstacle()
            if not obstacle and not self._mark():  # so that the cache is never copied ahead
                obstacle = "its cache is not on the direct path"
        except Exception as error:
            obstacle = _unexpected(error)
        self.use()
        if obstacle:
            self._shim.ckptscope_answer_drop(obstacle.encode())
        else:
            threading.Thread(target=self._listen, name="ckptscope-cache", daemon=True).start()
        return not obstacle

    def use(self) -> None:
        """Call this before anything is written to the cache."""
        if self._is_dead:
            self._shim.ckptscope_alive()
            self._is_dead = False

    def poll(self) -> None:
        """Call this between the engine's steps."""
        if (asked_at := self._asked_at) is None:
            return
        try:
            if self._is_dead or self._engine.forget():
                self._mark()
                why_not = None
            elif time.monotonic() - asked_at < BUSY_FOR_S:
                return
            else:
                why_not = b"requests are using it"
        except Exception as error:
            why_not = _unexpected(error).encode()
        self._asked_at = None
        self._shim.ckptscope_answer_drop(why_not)

    @property
    def is_asked(self) -> bool:
        return self._asked_at is not None

    def _mark(self) -> int:
        self._is_dead = True
        return sum(self._shim.ckptscope_dead(*each) for each in joined(self._engine.ranges()))

    def _listen(self) -> None:
        while True:
            self._shim.ckptscope_await_drop()
            self._asked_at = time.monotonic()
            self._engine.wake()


def joined(ranges: set[tuple[int, int]]) -> list[tuple[int, int]]:
    """Buffers that touch become one, or the chunks that two of them share would be kept."""
    whole: list[tuple[int, int]] = []
    for address, length in sorted(ranges):
        if whole and sum(whole[-1]) == address:
            address, before = whole.pop()
            length += before
        whole.append((address, length))
    return whole


def _unexpected(error: Exception) -> str:
    return f"the engine is not as the plugin expects: {error!r}"


def storage_of(tensor: Any) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()
