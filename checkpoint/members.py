"""Run one step on the members of a job, and keep track of where each of them stands."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.errors import DriverError, NoProcess, Refused
from ckptscope.errors import Error
from ckptscope.interrupts import Deferred

Progress = Callable[[str, int, int], None]

_AFTER = {"lock": "locked", "checkpoint": "checkpointed", "restore": "locked", "unlock": "running"}
_PASSING = ("checkpointing", "restoring")


class Member:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.was = self.state = "unknown"
        self.error: Exception | None = None


class Team:
    """One operation's view of a job. Its steps never raise: they add to `failures`."""

    def __init__(
        self,
        clients: Sequence[Client],
        timeout_ms: int,
        interrupt: Deferred,
        progress: Progress | None,
    ) -> None:
        self._members = [Member(client) for client in clients]
        self._deadline = time.monotonic() + timeout_ms / 1000 if timeout_ms else math.inf
        self._interrupt = interrupt
        self._progress = progress
        self.failures: list[Exception] = []

    def now(self, state: str, was: str | None = None) -> list[Member]:
        return [m for m in self._members if m.state == state and was in (None, m.was)]

    def is_interrupted(self) -> bool:
        return self._interrupt.pending is not None

    def is_well(self) -> bool:
        return not self.failures and not self.is_interrupted()

    def left_ms(self) -> int:
        """As a lock's timeout, where 0 means none."""
        left = self._deadline - time.monotonic()
        return 0 if left == math.inf else max(1, int(left * 1000))

    def survey(self) -> None:
        def is_over() -> bool:
            return self.is_interrupted() or time.monotonic() > self._deadline

        def ask(member: Member) -> None:
            while (state := member.client.state(is_over)) in _PASSING and not is_over():
                time.sleep(0.02)
            member.was = member.state = state
            if state not in _AFTER.values():
                raise Refused(
                    f"Process {member.client.pid} is {state}, so it takes no commands. "
                    "If that lasts, restart it or leave it out."
                )

        self._together("query", self._members, ask, 0, len(self._members))

    def run(
        self,
        step: str,
        members: Sequence[Member],
        action: Callable[[Client], None],
        sequential: bool = False,
        go_on: Callable[[], bool] = lambda: True,
    ) -> None:
        def act(member: Member) -> None:
            action(member.client)
            member.state = _AFTER[step]

        for done, batch in enumerate([[m] for m in members] if sequential else [members]):
            if batch and go_on():
                self._together(step, batch, act, done, len(members))

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever it is, the rollback must still run
            self.failures.append(error)

    def report(self) -> list[dict[str, int | str | None]]:
        return [
            {"pid": m.client.pid, "state": m.state, "error": str(m.error) if m.error else None}
            for m in self._members
        ]

    def failure(self, verb: str) -> Exception:
        """The first failure, of its own class, with the others and the outcome in its message."""
        first = self.failures[0]
        if isinstance(first, Error):
            if moved := [m for m in self._members if m.state != m.was and m.state != "exited"]:
                outcome = ", ".join(f"{m.client.pid} is {m.state}" for m in moved)
                outcome += ". Run it again, or `ckptscope resume`, when the cause is gone"
            else:
                outcome = "every living process is as it was before"
            causes = dict.fromkeys(map(str, self.failures))
            first.args = ("\n".join((*causes, f"The {verb} failed: {outcome}.")),)
        return first

    def _together(
        self,
        step: str,
        members: Sequence[Member],
        act: Callable[[Member], None],
        done: int,
        of: int,
    ) -> None:
        threads = [threading.Thread(target=self._try, args=(step, act, m)) for m in members]
        for thread, member in zip(threads, members, strict=True):
            try:
                thread.start()
            except RuntimeError:  # at the limit of threads
                self._try(step, act, member)
        while waiting := [thread for thread in threads if thread.is_alive()]:
            self._tell(step, done + len(threads) - len(waiting), of)
            waiting[0].join(0.1)
        self._tell(step, done + len(threads), of)

    def _tell(self, step: str, done: int, total: int) -> None:
        with suppress(Exception):  # a broken display must not leave a job half locked
            if self._progress:
                self._progress(step, done, total)

    def _try(self, step: str, act: Callable[[Member], None], member: Member) -> None:
        try:
            act(member)
        except Exception as error:
            member.error = member.error or error
            self.failures.append(error)
            if isinstance(error, NoProcess):
                member.state = "exited"
            elif isinstance(error, DriverError):
                member.state = error.state
