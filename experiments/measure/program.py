"""Start the user's program for a cycle, and tell when it is ready."""

import os
import pty
import select
import signal
import subprocess
import tempfile
import threading
import time
import tty
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.host.child import describe_end
from ckptscope.errors import Error

_SETTLE_S = 2.0  # with no other sign: time for the first allocations after CUDA has started
_GRACE_S = 10.0
_LONGEST_LINE = 1 << 16


@dataclass(frozen=True)
class Readiness:
    line: str | None = None
    after_s: float | None = None  # counted from the line if there is one, else from the start
    timeout_s: float = 600.0


class Program:
    """It runs in a session of its own, so Ctrl-C at our terminal does not get to it mid-cycle.

    Its output goes to a pseudo-terminal, because on a pipe most programs hold their lines back.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        ready: Readiness,
        echo: Callable[[str], None],
    ) -> None:
        self._ready, self._echo = ready, echo
        self._line_seen, self._stop_relay = threading.Event(), threading.Event()
        self._output, theirs = pty.openpty()
        tty.setraw(theirs)
        try:
            self._child = subprocess.Popen(
                command, env=environment, stdout=theirs, stderr=theirs, start_new_session=True
            )
        finally:
            os.close(theirs)
        self.pid = self._child.pid
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def _relay_output(self) -> None:
        pending = b""
        wanted = os.fsencode(self._ready.line or "")
        with suppress(OSError):  # EIO: the program has closed it
            while not self._stop_relay.is_set():
                if not select.select([self._output], [], [], 0.05)[0]:
                    continue
                pending += os.read(self._output, _LONGEST_LINE)
                if wanted in pending:
                    self._line_seen.set()
                *lines, pending = pending.split(b"\n")
                if len(pending) > _LONGEST_LINE:
                    lines, pending = [*lines, pending], b""
                for line in lines:
                    self._show(line)
        if pending:
            self._show(pending)

    def _show(self, line: bytes) -> None:
        latest = line.rstrip(b"\r").rpartition(b"\r")[2]  # of a progress bar's many states
        self._echo(latest.decode(errors="backslashreplace").expandtabs())

    def _end_relay(self, drain_s: float) -> None:
        self._relay.join(drain_s)
        self._stop_relay.set()
        self._relay.join()

    def _cuda_processes(self) -> list[int]:
        family = [self.pid, *procfs.descendants(self.pid)]
        return [pid for pid in family if service.find_service_thread(pid)]

    def _wait_until(self, done: Callable[[], object], deadline: float, otherwise: str) -> None:
        while not done():
            if (status := self._child.poll()) is not None:
                raise Error(
                    f"The program {describe_end(status)} before it was ready. "
                    "It must keep running while it is checkpointed."
                )
            if time.monotonic() > deadline:
                raise Error(
                    f"The program {otherwise} within {self._ready.timeout_s:g} s. "
                    "Check its output, or wait longer.",
                    options=["ready_timeout"],
                )
            time.sleep(0.02)

    def wait_until_ready(self) -> list[int]:
        """Returns the CUDA processes among the program and its descendants."""
        ready, deadline = self._ready, time.monotonic() + self._ready.timeout_s
        delay = ready.after_s or 0.0
        if ready.line is not None:
            self._wait_until(self._line_seen.is_set, deadline, f"did not print {ready.line!r}")
        elif ready.after_s is None:
            self._wait_until(self._cuda_processes, deadline, "did not start using CUDA")
            delay = _SETTLE_S
        until = time.monotonic() + delay
        self._wait_until(lambda: time.monotonic() >= until, float("inf"), "")
        found = self._cuda_processes()
        if not found:
            raise Error(
                "The program is not a CUDA process, or has not initialised CUDA yet. "
                "Choose a later sign that it is ready.",
                options=["ready_line", "ready_after"],
            )
        return found

    def wait(self) -> int:
        return self._child.wait()

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGTERM)
            try:
                self._child.wait(_GRACE_S)
            except subprocess.TimeoutExpired:
                os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()
        self._end_relay(1.0)
        os.close(self._output)

    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def leave(self) -> str:
        """Let it outlive us. Returns the file that its output goes to from now on."""
        self._end_relay(0.0)
        log, path = tempfile.mkstemp(prefix=f"ckptscope-{self.pid}-", suffix=".log")
        subprocess.Popen(
            ["cat"],
            stdin=self._output,
            stdout=log,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(log)
        os.close(self._output)
        return path
