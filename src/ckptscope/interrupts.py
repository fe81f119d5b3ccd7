"""Putting off Ctrl-C and its kin until a process is in a state in which we can leave it."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Deferred:
    """Signals that arrive inside the block are noted, and the first is raised again at its end.

    Only signals that would end the program are put off. One that the program ignores, or has its
    own handler for, is left alone. Enclosing blocks hear of a signal at once. Off the main thread
    this does nothing, since Python runs no handler there.
    """

    def __init__(self, on_signal: Callable[[], None] = lambda: None) -> None:
        self.pending: int | None = None
        self._on_signal = on_signal
        self._before: dict[int, Any] = {}

    def __call__(self, number: int, frame: object) -> None:
        if self.pending is None:
            self.pending = number
            self._on_signal()
        if isinstance(outer := self._before.get(number), Deferred):
            outer(number, frame)

    def __enter__(self) -> Deferred:
        self._before.clear()
        with suppress(ValueError):
            for number in SIGNALS:
                handler = signal.getsignal(number)
                is_default = handler in (signal.SIG_DFL, signal.default_int_handler)
                if is_default or isinstance(handler, Deferred):
                    self._before[number] = handler
                    signal.signal(number, self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._before.items():
            if signal.getsignal(number) is self:  # or the program has set its own since
                signal.signal(number, handler)
        if self.pending is not None and kind is None:  # an error says more than the interrupt
            signal.raise_signal(self.pending)


def _restore_in_forked_child() -> None:
    """The child of another thread never reaches the end of the block."""
    for number in SIGNALS:
        while isinstance(handler := signal.getsignal(number), Deferred):
            signal.signal(number, handler._before[number])


os.register_at_fork(after_in_child=_restore_in_forked_child)


def treat_all_as_ctrl_c() -> None:
    """So that a command cleans up however it is told to stop."""
    for number in SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
