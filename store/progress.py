"""Long work: sharing it between threads, and telling the caller how far it is."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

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
) -> list[_Result]:
    """Return the result of `work` for each item, in order."""
    total, done = sum(map(bytes_of, items)), [0]

    def counted(item: _Item) -> _Result:
        result = work(item)
        done.append(bytes_of(item))
        return result

    return ask_each(items, counted, threads(), lambda _: progress(step, sum(done), total))


@contextmanager
def watching(step: str, measure: Callable[[], int], progress: Progress) -> Iterator[None]:
    """During the block, another thread reports by how much `measure` has grown."""
    over, first = threading.Event(), measure()

    def watch() -> None:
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
