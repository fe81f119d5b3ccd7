"""A connection to the service thread that libcuda runs in every CUDA process."""

from __future__ import annotations

import fcntl
import os
import select
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from ckptscope.checkpoint.driver import liveness, service
from ckptscope.checkpoint.driver.protocol import CONNECT, REPLY, Op, command
from ckptscope.checkpoint.errors import Busy, Overdue, Unreachable
from ckptscope.checkpoint.host import locks, marks, procfs

GiveUp = Callable[[], bool]

POLL_S = 0.1
PATIENCE_S = 10.0  # an exchange takes under a millisecond unless the thread is in a phase
_BUSY_FACTOR = 30  # a stock checkpoint of the largest GPU takes a few minutes
_PIPE_BUF = 4096


def open_pipe(pid: int, thread: service.ServiceThread, target_fd: int, mode: int) -> int:
    """Open one of the service thread's pipes, and return our descriptor for it."""
    path = f"/proc/{pid}/fd/{target_fd}"
    try:
        # Checked first: opening a device, or writing to a file, could do harm.
        if stat.S_ISFIFO(os.stat(path).st_mode):
            opened = os.open(path, mode | os.O_NONBLOCK)
            try:  # it may be passed to a child, which has other uses for 0, 1 and 2
                return fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, 3)
            finally:
                os.close(opened)
    except PermissionError:
        liveness.alive(pid, thread.tid)
        raise liveness.no_permission(pid) from None
    except OSError as error:
        procfs.raise_if_our_limit(error)
        liveness.check_not_dying(pid, thread.tid)
    raise Unreachable(
        f"Descriptor {target_fd} of process {pid} should be the driver's service pipe "
        "and is not. The program closed it, or this driver speaks another protocol."
    )


class Connection:
    """`give_up` is asked ten times a second while we wait, and can end the wait."""

    def __init__(
        self, pid: int, give_up: GiveUp | None = None, patience_s: float = PATIENCE_S
    ) -> None:
        self._pid = pid
        self._give_up = give_up
        self._connected = False
        self._thread = service.service_thread(pid)
        liveness.check_runs(pid, self._thread.tid)
        with ExitStack() as private:
            with ExitStack() as public:
                requests = self._open(public, self._thread.write_fd, os.O_WRONLY)
                replies = self._open(public, self._thread.read_fd, os.O_RDONLY)
                public.callback(locks.unlock, requests)
                self._take_turn(requests, patience_s)
                read_fd, write_fd = self._request_pair(requests, replies, patience_s)
                self._answers = self._open(private, read_fd, os.O_RDONLY)
                self._commands = self._open(private, write_fd, os.O_WRONLY)
                self.ask(command(Op.HANDSHAKE), patience_s)
            self._close = private.pop_all().close
        self._connected = True

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def ask(self, message: bytes, patience_s: float | None = None) -> tuple[int, int, bytes]:
        """The result, the state, and whatever the shim put behind them."""
        self._send(self._commands, message)
        answer = self._receive(self._answers, _PIPE_BUF, patience_s)
        result, state = REPLY.unpack_from(answer)
        return result, state, answer[REPLY.size :]

    def _open(self, stack: ExitStack, target_fd: int, mode: int) -> int:
        fd = open_pipe(self._pid, self._thread, target_fd, mode)
        stack.callback(os.close, fd)
        return fd

    def _request_pair(self, requests: int, replies: int, patience_s: float) -> tuple[int, int]:
        """Return the target's descriptors for a private pair of pipes.

        Replies carry no addressee, and any pair will do. So we take one for each request, also if
        it was meant for a client that was killed: draining the pipe could starve NVIDIA's client,
        which does not take turns with us. A request that we give up on is flagged, and the next
        client takes it over. Otherwise each query during a long step would leak a pair.
        """
        if not (marks.has_flag(requests) and marks.set_flag(requests, False)):
            self._send(requests, CONNECT)
        try:
            read_fd, write_fd = REPLY.unpack(self._receive(replies, REPLY.size, patience_s))
        except Busy:
            marks.set_flag(requests, True)
            raise
        return read_fd, write_fd

    def _take_turn(self, fd: int, patience_s: float) -> None:
        tries = self._tries(patience_s)  # which raises when it is time to give up
        locks.wait_for_lock(fd, lambda: next(tries))

    def _send(self, fd: int, message: bytes) -> None:
        try:
            os.write(fd, message)
        except OSError:
            raise self._hung_up() from None

    def _receive(self, fd: int, room: int, patience_s: float | None) -> bytes:
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        answer = b""
        for _ in self._tries(patience_s):
            with suppress(BlockingIOError):  # another client was quicker, and ours is to come
                if poller.poll(POLL_S * 1000):
                    answer = os.read(fd, room)
                    break
        if len(answer) < REPLY.size:
            raise self._hung_up()
        return answer

    def _tries(self, patience_s: float | None) -> Iterator[None]:
        """A busy thread gets longer: it may be in a checkpoint. But it also spins in a lock."""
        ticks, began = -1, time.monotonic()
        idle_since = began
        while True:
            yield
            now = self._alive()
            if self._give_up and self._give_up():
                raise Overdue(self._pid, sent=self._connected)
            if now.cpu_ticks != ticks:
                ticks, idle_since = now.cpu_ticks, time.monotonic()
            waited = time.monotonic() - began
            if patience_s is not None and (
                time.monotonic() - idle_since > patience_s or waited > patience_s * _BUSY_FACTOR
            ):
                liveness.check_runs(self._pid, self._thread.tid)
                raise Busy(
                    f"Process {self._pid} did not answer in {waited:.0f} s. Its service thread "
                    "may be frozen, or waiting for a kernel on behalf of another lock. Try again."
                )

    def _hung_up(self) -> Unreachable:
        liveness.check_not_dying(self._pid, self._thread.tid)
        return Unreachable(f"Process {self._pid} closed its service pipe. Is it exiting?")

    def _alive(self) -> procfs.Stat:
        return liveness.alive(self._pid, self._thread.tid)
