"""Threads for blocking work. Unlike an executor's, one that hangs cannot keep us from exiting."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_idle = threading.Semaphore(0)


def _work() -> None:
    while True:
        _jobs.get()()
        _idle.release()


def blocking(function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """Call the function on an idle thread, or on a new one, so that it never waits for another."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def job() -> None:
        try:
            result.set_result(function(*arguments))
        except Exception as error:
            result.set_exception(error)

    if not _idle.acquire(blocking=False):
        threading.Thread(target=_work, name="serve", daemon=True).start()
    _jobs.put(job)
    return asyncio.wrap_future(result)
