"""One client at a time: whatever changes a process holds it first.

A hold is a lock on the process's own reply pipe, so it binds every user and container that can
reach the process, and ends when its holders are gone. NVIDIA's clients do not take it.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from ckptscope.checkpoint.driver import liveness, service
from ckptscope.checkpoint.driver.pipe import GiveUp, open_pipe
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import Busy
from ckptscope.checkpoint.host import locks, marks, procfs
from ckptscope.checkpoint.host.log import DEBUG, log

VARIABLE = "CKPTSCOPE_HOLD"  # the tokens of the holds that a child process inherits
PATIENCE_S = 300.0  # a stock checkpoint of the largest GPU takes a few minutes

_ACTIVITIES = (State.LOCKING, State.CHECKPOINTING, State.RESTORING)  # signs, by their offset
_ACTIVITY_SIGNS = range(len(_ACTIVITIES))
_TOKEN_SIGNS = range(1 << 56, 2 << 56)

_in_force: ContextVar[tuple[Hold, ...]] = ContextVar("holds", default=())
_open: set[Hold] = set()


class Hold:
    """The hold of one process, through the descriptor `fd`. `token` lets a child inherit it."""

    def __init__(self, pid: int, fd: int, token: int = 0) -> None:
        self.pid, self.fd, self.token = pid, fd, token
        self.inode = os.fstat(fd).st_ino
        self.handed_over = False  # a guardian shares it, and goes on after we are done
        _open.add(self)

    @classmethod
    def open(cls, pid: int) -> Hold:
        """Open what the hold of a process is taken on, without taking it."""
        if thread := service.find_service_thread(pid):
            return cls(pid, open_pipe(pid, thread, thread.read_fd, os.O_RDONLY))
        liveness.alive(pid)  # its driver may be one whose pipes we cannot find
        return cls(pid, os.open(f"/proc/{pid}", os.O_RDONLY))

    def take(self, give_up: GiveUp) -> None:
        """Inherit the hold from a parent that has it, or else wait for it."""
        for word in os.environ.get(VARIABLE, "").split(","):
            token = int(word) if word.isdecimal() else 0
            if token in _TOKEN_SIGNS and marks.find_sign(self.fd, range(token, token + 1)):
                self.token = token
                return
        if not locks.wait_for_lock(self.fd, give_up):
            raise self._busy()
        self.token = _TOKEN_SIGNS[int.from_bytes(os.urandom(7))]
        marks.show_sign(self.fd, self.token)

    def announce(self, activity: State | None) -> None:
        """Say which step the process is in, for those who cannot ask it meanwhile."""
        marks.remove_signs(self.fd, _ACTIVITY_SIGNS)
        if activity:
            marks.show_sign(self.fd, _ACTIVITIES.index(activity))

    def activity(self) -> State | None:
        """Return the step that another client has announced, if there is one."""
        found = marks.find_sign(self.fd, _ACTIVITY_SIGNS)
        return None if found is None else _ACTIVITIES[found]

    def let_go(self) -> None:
        """End the hold, also for the guardians that share it, unless it was handed to one."""
        if self.fd >= 0 and not self.handed_over:
            marks.remove_signs(self.fd, range(_TOKEN_SIGNS.stop))
            locks.unlock(self.fd)
        self.close()

    def close(self) -> None:
        """Give up our share. The hold ends when nobody has one."""
        _open.discard(self)
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def _busy(self) -> Busy:
        if thread := service.find_service_thread(self.pid):
            liveness.check_runs(self.pid, thread.tid)  # this may be what the holder waits for
        doing = f", which is {activity} it" if (activity := self.activity()) else ""
        return Busy(
            f"Process {self.pid} is held by another ckptscope client{doing}. Nothing was changed. "
            "Try again when that has ended, or wait longer.",
            options=["timeout"],
            pids=[self.pid],
        )


class Holds(dict[int, Hold]):
    """The holds of several processes, by pid."""

    def environment(self) -> dict[str, str]:
        """Return the variables with which a child process inherits these holds."""
        return {VARIABLE: ",".join(str(hold.token) for hold in self.values())}


def in_force() -> list[Hold]:
    """Return the holds that the enclosing blocks of this thread have."""
    return [hold for hold in _in_force.get() if hold.fd >= 0]


def adopt(holds: Iterable[Hold]) -> None:
    """In a guardian: carry on with the holds of the client that started it."""
    _in_force.set(tuple(holds))


@contextmanager
def holding_each(opened: Iterable[Hold], give_up: GiveUp) -> Iterator[Holds]:
    """Take the holds that were just opened, unless an enclosing block has them."""
    enclosing = {hold.inode: hold for hold in in_force()}
    holds, wanted = Holds(), []
    with ExitStack() as stack:
        for hold in opened:
            stack.callback(hold.let_go)
            holds[hold.pid] = enclosing.setdefault(hold.inode, hold)
            if holds[hold.pid] is hold:
                wanted.append(hold)
            else:
                hold.close()
        # Every client takes them in this order, so overlapping jobs cannot deadlock.
        for hold in sorted(wanted, key=lambda hold: hold.inode):
            hold.take(give_up)
            log(DEBUG, "Holding process %d", hold.pid)
        before = _in_force.get()
        _in_force.set((*before, *wanted))
        stack.callback(_in_force.set, before)
        yield holds


@contextmanager
def holding(pids: Iterable[int], timeout_s: float = PATIENCE_S) -> Iterator[Holds]:
    """Keep every other ckptscope client from changing these processes during the block.

    Blocks may be nested in one thread. `Busy` is raised if a process is not free in time.
    """
    deadline = time.monotonic() + timeout_s
    opened = (Hold.open(procfs.process_of(pid)) for pid in pids)
    with holding_each(opened, lambda: time.monotonic() > deadline) as holds:
        yield holds


def _close_in_forked_child() -> None:
    for hold in [*_open]:
        hold.close()


os.register_at_fork(after_in_child=_close_in_forked_child)
