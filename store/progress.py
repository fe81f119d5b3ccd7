"""Long work: sharing it between threads, and telling the caller how far it is."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from ckptscope.checkpoint.errors import Cancelled
from ckptscope.checkpoint.transition.parallel import ask_each

# It gets the step, its bytes so far, and how many there will be, or 0 if that is unknown.
Progress = Callable[[str, int, int], None]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_FEWEST_THREADS, _MOST_THREADS = 8, 32  # they wait for the disk too
_PERIOD_S = 0.25


def ignore(step: str, done: int, total: int) -> None:
    """Take the place of a `Progress` that was not given."""


def threads() -> int:
    return min(max(len(os.sched_getaffinity(0)), _FEWEST_THREADS), _MOST_THREADS)


def in_parallel(
    work: Callable[[_Item], _Result],
    items: Sequence[_Item],
    bytes_of: Callable[[_Item], int],
    step: str,
    progress: Progress,
    width: int = 0,
) -> list[_Result]:
    """Return the result of `work` for each item, in order. After a failure, no more are begun."""
    total, done = sum(map(bytes_of, items)), [0]
    failures: list[Exception] = []

    def counted(item: _Item) -> _Result:
        if failures:
            raise failures[0].with_traceback(None)
        try:
            result = work(item)
        except Exception as error:
            failures.append(error)
            raise
        done.append(bytes_of(item))
        return result

    return ask_each(items, counted, width or threads(), lambda _: progress(step, sum(done), total))


@contextmanager
def watching(step: str, measure: Callable[[], int], progress: Progress) -> Iterator[None]:
    """During the block, another thread reports by how much `measure` has grown."""
    over, first = threading.Event(), measure()

    def watch() -> None:
        with suppress(Cancelled):  # only the thread that does the work can act on that
            while not over.wait(_PERIOD_S):
                progress(step, max(0, measure() - first), 0)

    progress(step, 0, 0)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


class Steps:
    """Says how far a job is, and adds up how long each of its steps takes."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.seconds: dict[str, float] = {}
        self._last = time.perf_counter()

    def end(self, step: str) -> None:
        """Count the time since the last call towards that step."""
        before, self._last = self._last, time.perf_counter()
        self.seconds[step] = round(self.seconds.get(step, 0) + self._last - before, 4)
