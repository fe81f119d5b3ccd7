"""Do something to each member of a job, to as many at once as our limits allow."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence

from ckptscope.checkpoint.host import procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    _Item = TypeVar("_Item")
    _Found = TypeVar("_Found")

_DESCRIPTORS_EACH = 6  # a connection's four pipes, one being opened, and a file of /proc
_TICK_S = 0.1


def widest(count: int) -> int:
    """Return how many of `count` processes we have the descriptors to talk to at once."""
    if count < 2:
        return 1
    spare = os.sysconf("SC_OPEN_MAX") - len(procfs.numbered("/proc/self/fd"))
    return max(1, min(count, spare // _DESCRIPTORS_EACH))


def for_each(
    members: Sequence[_Item],
    work: Callable[[_Item], None],
    width: int,
    tell: Callable[[int], None],
    abort: Callable[[], None],
) -> None:
    """Call `work`, which must not raise, on other threads, and `tell` how many are done on this.

    A signal handler of the program's may raise here at any time. Then `abort` is called, and the
    work is waited for all the same.
    """
    waiting, done = iter(members), []
    all_done = threading.Event()

    def serve() -> None:
        for member in waiting:
            try:
                work(member)
            finally:
                done.append(member)
                if len(done) == len(members):
                    all_done.set()

    started = 0
    try:
        try:
            for started in range(1, width + 1):  # noqa: B007
                threading.Thread(target=serve, name="ckptscope-step").start()
        except RuntimeError:  # at the limit of threads
            serve()
        tell(len(done))
        while not all_done.wait(_TICK_S):
            tell(len(done))
    except BaseException:
        abort()
        done.extend(waiting)  # nobody will begin these
        while started and len(done) < len(members):
            all_done.wait(_TICK_S)
        raise
    tell(len(done))


def ask_each(
    members: Sequence[_Item],
    ask: Callable[[_Item], _Found],
    width: int | None = None,
    tell: Callable[[int], None] = lambda _: None,
) -> list[_Found]:
    """Return the answer for each member, or raise the first failure once all have been asked.

    The standard thread pool would not do: it takes no work once the main thread has ended.
    """
    answers: dict[int, _Found] = {}
    failures: list[Exception] = []

    def work(index: int) -> None:
        try:
            answers[index] = ask(members[index])
        except Exception as error:
            failures.append(error)

    if indices := range(len(members)):
        width = min(width, len(members)) if width else widest(len(members))
        for_each(indices, work, width, tell, lambda: None)
    if failures:
        raise failures[0]
    return [answers[index] for index in indices]
