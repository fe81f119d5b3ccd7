"""Change a shim's settings for a while, and have them put back however we end."""

import time
from contextlib import ExitStack, suppress
from typing import Self

from ckptscope.checkpoint.coordination.guardian import Guardian
from ckptscope.checkpoint.errors import NoProcess, NotCuda, Unreachable
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import channel
from ckptscope.checkpoint.shim.orders import Order

# A pid, the time at which its process started, and the orders that put its settings back.
Loan = tuple[int, int | None, list[tuple[str, str]]]

_RETRY_S = 1.0


def _put_back(pid: int, started: int | None, orders: list[tuple[str, str]]) -> None:
    with suppress(NoProcess, NotCuda, channel.OrderFailed):
        if procfs.is_alive(pid, started):
            channel.ask(pid, *map(Order._make, orders))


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
    """Orders that shims are given when the block ends, or when this process is killed in it."""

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

    def add(self, pid: int, *orders: Order) -> None:
        """Call this before making the change that the orders undo."""
        self._loans.append((pid, procfs.start_time(pid), [(*order,) for order in orders]))
        self._guardian.add(self._loans[-1])
