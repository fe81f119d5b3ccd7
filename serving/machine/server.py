"""One server, for the life of its process. What blocks here runs on threads."""

import http.client
import json
import math
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.host.killing import Processes
from ckptscope.serving.config import Model
from ckptscope.serving.exchange import LOG_QUOTE
from ckptscope.serving.machine import logs
from ckptscope.serving.machine.process import Family
from ckptscope.serving.machine.records import ServerRecord
from ckptscope.serving.machine.site import Site
from ckptscope.serving.scheduling.state import Tier

PROBE_S = 5.0


class Server:
    """Whoever drives its process holds `driving`. A move that passes its `deadline` is given up."""

    def __init__(self, model: Model, site: Site, record: ServerRecord | None = None) -> None:
        self.model, self.site, self.record = model, site, record
        self.log: Path | None = Path(record.log) if record and record.log else None
        self.log_start = 0
        self.child: subprocess.Popen[bytes] | None = None
        self.detached: Processes = {}  # its processes that have left the tree
        self.cuda_pids: list[int] = []  # as they were last found
        self.suspended: set[int] = set()
        self.tier = Tier.STOPPED
        self.swaps = model.swap != "restart" and (not record or record.swaps)
        self.parks = model.can_park
        self.driving = threading.Lock()
        self.steps: dict[str, float] = {}  # the seconds of each part of the last move
        self.moved: dict[str, int] = {}  # what became of its GPU memory in that move, in bytes
        self.last_freed: int | None = None  # by its last park, if that was in part
        self.has_written = False  # that park, to the host's copy
        self.away = 0  # the bytes of its GPU memory that the direct path has moved off
        self.has_told_of_cache = False
        self.deadline, self.allowed_s = math.inf, math.inf
        self.unwanted = threading.Event()  # a start need not go on
        self.is_stopping = False
        self.is_paused = False  # its start waits for a hand-over to end
        self.last_lines: list[str] = []  # of its log, when it last failed
        self.heard_at = 0.0  # when a request last got anything from it
        self.timeouts = 0  # of requests, in a row

    @property
    def family(self) -> Family:
        if record := self.record:
            return Family(record.pid, record.started, self.log, record.mark)
        return Family(None, 0, self.log, None)

    @property
    def roots(self) -> list[int]:
        """The processes at or below which all of its own are."""
        detached = (pid for pid, started in self.detached.items() if procfs.remains(pid, started))
        return [self.record.pid, *detached] if self.record else []

    def note(self, record: ServerRecord) -> None:
        self.record = record
        self.site.servers[self] = None
        self.site.records.write(record)

    def find_detached(self) -> None:
        assert self.record
        tree = {self.record.pid, *procfs.descendants(self.record.pid)}
        self.detached = {pid: at for pid, at in self.family.members().items() if pid not in tree}

    def allow(self, seconds: float) -> None:
        """Give the next part of a move that long."""
        self.deadline, self.allowed_s = time.monotonic() + seconds, seconds

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.steps[step] = time.monotonic() - began

    def add_steps(self, steps: Mapping[str, float]) -> None:
        self.steps |= {step: self.steps.get(step, 0) + seconds for step, seconds in steps.items()}

    def death(self) -> str | None:
        """Return how the server ended, if it has."""
        child, record = self.child, self.record
        status = child.poll() if child else None
        if not record or (status is None and (child or record.is_alive)):
            return None
        how = "" if status is None else f" with status {status}"
        how = f" by signal {-status}" if status and status < 0 else how
        return f"The server of {self.model.name} ended{how}.{self.last_words()}"

    def is_frozen(self) -> bool:
        """Return whether a signal has stopped it, or one of its CUDA processes."""
        stats = map(procfs.stat, {*self.roots, *self.cuda_pids})
        return any(found and found.state == "T" for found in stats)

    def answers(self, patience_s: float = PROBE_S) -> bool:
        """Return whether its `ready` path gives 200 or, if it has none, its port is open."""
        if not (record := self.record):
            return False
        if not self.model.ready:
            with (
                suppress(OSError),
                socket.create_connection(("127.0.0.1", record.port), patience_s),
            ):
                return True
            return False
        return self._fetch(self.model.ready, None, patience_s) is not None

    def ask(self, path: str, fields: object = None, patience_s: float = PROBE_S) -> Any:
        """Get the path, or post the fields to it. Return the JSON that came with 200, or None."""
        body = None if fields is None else json.dumps(fields).encode()
        with suppress(ValueError, RecursionError):
            return json.loads(self._fetch(path, body, patience_s) or b"")
        return None

    def _fetch(self, path: str, body: bytes | None, patience_s: float) -> bytes | None:
        if not (record := self.record):
            return None
        headers = {"Connection": b"close", "Content-Type": b"application/json"}
        if record.key:
            headers["Authorization"] = f"Bearer {record.key}".encode()
        connection = http.client.HTTPConnection("127.0.0.1", record.port, timeout=patience_s)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("POST" if body else "GET", path, body, headers)
            response = connection.getresponse()
            answer = response.read(1 << 16)
            return answer if response.status == 200 else None
        return None

    def last_words(self) -> str:
        """Return a sentence, with a space before it, on how its log ends."""
        key = self.record.key if self.record else None
        self.last_lines = logs.last_lines(self.log, [key], self.log_start) if self.log else []
        if not self.last_lines:
            return " It printed nothing." if self.log else ""
        return f"{LOG_QUOTE}{self.log}, ends: {logs.cause(self.last_lines)}"
