"""Hold some processes, take steps on them, and undo those steps if anything goes wrong."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from ckptscope.checkpoint.coordination import hold
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import Busy, Cancelled, LockPending, NoProcess, WrongState
from ckptscope.checkpoint.host import folders, procfs
from ckptscope.checkpoint.host.log import INFO, WARNING, log
from ckptscope.checkpoint.transition import arguments, steps
from ckptscope.checkpoint.transition.journal import Facts, Journal
from ckptscope.checkpoint.transition.member import Member
from ckptscope.checkpoint.transition.observer import Observer
from ckptscope.checkpoint.transition.requests import Request
from ckptscope.checkpoint.transition.result import Result
from ckptscope.checkpoint.transition.stepper import Stepper
from ckptscope.errors import Error
from ckptscope.interrupts import Deferred

TYPE_CHECKING = False
if TYPE_CHECKING:
    from threading import Event
    from typing import Any

_SETTLED = (State.RUNNING, State.LOCKED, State.PARKED, State.CHECKPOINTED)


class Transition(Stepper):
    """One operation on some processes, as a context manager.

    Entering it holds the processes and learns their states. If the block raises, is cancelled, or
    this process dies, the steps taken in it are undone. `verb` names the operation.

    `timeout_ms` is the deadline for the processes to be free, to answer and to lock. With 0 there
    is none; with None, only other clients are given up on, after five minutes. `wait_s` is added
    to it. A transition that `is_job` refuses processes that take no commands, and its errors say
    where they left each. With `outlives_members`, it goes on when some are dead or ruined, and
    raises that at its end. One that `is_temporary` is undone if we die, however far it got.
    """

    def __init__(
        self,
        clients: Sequence[Client],
        verb: str,
        *,
        timeout_ms: int | None = None,
        wait_s: float = 0,
        sequential: bool = False,
        cancel: Event | None = None,
        observer: Observer | None = None,
        is_job: bool = True,
        outlives_members: bool = False,
        is_temporary: bool = False,
    ) -> None:
        members = [Member(client) for client in clients]
        sequential = bool(sequential) or (len(members) > 1 and _in_a_launched_job(members))
        super().__init__(Journal(members, Facts(sequential, outlives_members)), observer)
        self.verb = verb
        self.result = Result(verb, 0.0, {}, ())
        self._timeout_ms = arguments.timeout(timeout_ms)
        self._patience_s = arguments.wait(wait_s) + (
            hold.PATIENCE_S if timeout_ms is None else self._timeout_ms / 1000 or math.inf
        )
        arguments.check_event(cancel)
        folders.check_runtime_folder()
        self._cancel, self._is_job, self._is_temporary = cancel, is_job, is_temporary
        self._signals = Deferred(self.observer.interrupted)
        self._holding = ExitStack()
        self._began = time.monotonic()
        self._client_pid = os.getpid()

    def __enter__(self) -> Transition:
        self._began = time.monotonic()
        self._signals.__enter__()
        try:
            self._take_holds()
            self.run("query", self.among(State.UNKNOWN), self._survey)
            if self.failures:
                raise self.failures[0]
        except BaseException as error:
            self.__exit__(type(error), error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        if self.is_in_fork():
            return self._signals.__exit__(BaseException)
        try:
            with self._holding, closing(self.journal):
                if error:
                    self._undo_or_hand_over()
            error = self._conclude(error)
        except BaseException:
            self._signals.__exit__(BaseException)
            raise
        self._pass_signal_on(error)
        if error and kind is None:
            raise error

    def is_in_fork(self) -> bool:
        """Return whether we are a child that was forked in the block, and so hold nothing."""
        return os.getpid() != self._client_pid

    def is_cancelled(self) -> bool:
        asked = self._signals.pending is not None or bool(self._cancel and self._cancel.is_set())
        return asked or super().is_cancelled()

    def check_cancelled(self) -> None:
        if self.is_cancelled():
            raise self._cancellation()

    def commit_to(self, request: Request) -> None:
        if not self._is_temporary:
            super().commit_to(request)

    def lock(self, members: Sequence[Member], timeout_ms: int | None = None) -> None:
        """Lock the processes at once, by the transition's deadline unless a timeout is given."""
        self.check_cancelled()
        if timeout_ms is None and self._timeout_ms:
            spent_ms = int((time.monotonic() - self._began) * 10) * 100
            timeout_ms = max(1, self._timeout_ms - spent_ms)
        super().lock(members, timeout_ms)

    def delegate(self) -> dict[str, Any]:
        """Count whatever happens to the processes from now on as our doing.

        Return the arguments for `subprocess` with which a child inherits the holds, and is waited
        for by the guardian if we die.
        """
        self.journal.start_guardian()
        for member in self.among(*_SETTLED):
            self.journal.begin(member, "delegated")
        lifeline = self.journal.guardian.lifeline if self.journal.guardian else -1
        return {
            "env": os.environ | self._holds.environment(),
            "pass_fds": [lifeline] if lifeline >= 0 else [],
        }

    @contextmanager
    def signals_let_through(self) -> Iterator[None]:
        """Do not put off signals during the block, in which the caller's own code runs."""
        self._signals.__exit__(BaseException)
        try:
            self.check_cancelled()  # or a signal that was put off would wait for the block's end
            yield
        finally:
            self._signals.__enter__()

    def _is_over(self) -> bool:
        return self.is_cancelled() or time.monotonic() - self._began > self._patience_s

    def _take_holds(self) -> None:
        try:
            holding = hold.holding_each(self._open(), self._is_over)
            self._holds = self._holding.enter_context(holding)
        except Busy:
            self.check_cancelled()
            raise
        self.count("wait", time.monotonic() - self._began)
        for member in self.members:
            member.hold = self._holds.get(member.pid)

    def _open(self) -> Iterator[hold.Hold]:
        for member in self.members:
            try:
                member.client.check_same_process()
                yield hold.Hold.open(member.pid)
            except NoProcess as death:
                member.state = State.EXITED
                self.blame(member, death)

    def _survey(self, member: Member) -> None:
        member.state = steps.observe(member.client, self._is_over)
        while self._is_job and member.state.is_passing and not self._is_over():
            time.sleep(0.02)
            member.state = steps.observe(member.client, self._is_over)
        self.journal.surveyed(member)
        if self._is_job and member.state == State.FAILED:
            from ckptscope.checkpoint.driver import results

            raise results.ruined(member.pid)
        if self._is_job and member.state not in _SETTLED:
            message = (
                f"Process {member.pid} is {member.state}, so it takes no commands. "
                "If that lasts, restart it or leave it out."
            )
            raise Busy(message) if member.state.is_passing else WrongState(message)

    def _undo_or_hand_over(self) -> None:
        """What we cannot undo now, the guardian undoes when it can. It stays held until then."""
        left = self.journal.unfinished()  # all of it, should the undo itself be interrupted
        try:
            self.undo()
            left = [m for m in self.journal.unfinished() if m.pending or m.state == State.LOCKED]
        finally:
            if left and self.journal.hand_over(left):
                for member in left:
                    log(WARNING, "Process %d will be put back when it answers", member.pid)
                    if member.hold:
                        member.hold.handed_over = True

    def _cancellation(self) -> Cancelled:
        how = "cancelled" if self._signals.pending is None else "interrupted by a signal"
        return Cancelled(f"The {self.verb} was {how}.")

    def _conclude(self, error: BaseException | None) -> BaseException | None:
        """Make the result, and return the error that the operation ends with."""
        error = error or next(iter(self.losses), None)
        for member in self.members if isinstance(error, Cancelled) else ():
            if isinstance(member.error, Busy | LockPending):  # it was we who stopped waiting
                member.error = error
        if error and not any(member.error for member in self.members):
            named = error.pids if isinstance(error, Error) else ()
            for member in [m for m in self.members if m.pid in named] or self.members:
                member.error = error
        seconds = time.monotonic() - self._began
        members = tuple(member.result() for member in self.members)
        self.result = Result(self.verb, seconds, dict(self.seconds), members)
        states = ", ".join(f"{member.pid} is {member.state}" for member in members)
        ended = f"failed after {seconds:.3f} s ({error})" if error else f"took {seconds:.3f} s"
        log(WARNING if error else INFO, "The %s %s: %s", self.verb, ended, states)
        if self._is_job and isinstance(error, Error) and self.among(*_SETTLED, State.FAILED):
            from ckptscope.checkpoint.transition.failures import summarise

            summarise(error, [*self.losses, *self.failures], self.verb, self.members)
        return error

    def _pass_signal_on(self, error: BaseException | None) -> None:
        """Raise the signal that was put off. A failure that it did not cause goes with it."""
        try:
            self._signals.__exit__(None)
        except KeyboardInterrupt:
            if isinstance(error, Error) and (
                self.journal.unfinished() or error.code != Cancelled.code
            ):
                raise KeyboardInterrupt(str(error)) from error
            raise


def _in_a_launched_job(members: Sequence[Member]) -> bool:
    """NVIDIA requires the processes of a job file to be checkpointed one at a time."""
    return any(procfs.variable(member.pid, "CUDA_CHECKPOINT_JOB_FILE") for member in members)
