"""Change a shim's settings for a while, and have them put back however we end."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Self

from ckptscope.checkpoint.driver import control
from ckptscope.checkpoint.driver.guardian import Guardian
from ckptscope.checkpoint.errors import NoProcess, NotCuda, Unreachable
from ckptscope.checkpoint.host import procfs

# A pid, the time at which its process started, and the message that puts its settings back.
Loan = tuple[int, int | None, dict[str, str]]

_RETRY_S = 1.0


def _put_back(pid: int, started: int | None, message: dict[str, str]) -> None:
    with suppress(NoProcess, NotCuda):
        if started is not None and procfs.start_time(pid) == started:
            control.ask_shim(pid, message)


def _put_back_for_the_dead(*loans: Loan) -> None:
    """A guardian runs this, so it can wait for a process that is stopped or frozen."""
    waiting = list(reversed(loans))
    while waiting:
        for loan in [*waiting]:
            with suppress(Unreachable):
                _put_back(*loan)
                waiting.remove(loan)
        time.sleep(_RETRY_S if waiting else 0)


class Loans:
    """Messages that shims are sent when the block ends, or when this process is killed in it."""

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        self._guardian = self._stack.enter_context(Guardian(_put_back_for_the_dead))
        self._loans: list[Loan] = []
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for loan in reversed(self._loans):
                try:
                    _put_back(*loan)
                except Unreachable:  # it is stopped for now, so the guardian goes on trying
                    self._stack.callback(self._guardian.hand_over)

    def add(self, pid: int, message: Mapping[str, str]) -> None:
        """Call this before making the change that `message` undoes."""
        self._loans.append((pid, procfs.start_time(pid), dict(message)))
        self._guardian.add(self._loans[-1])
