"""End processes, and never a later one that has been given the same pid."""

import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from ckptscope.checkpoint.host import procfs

Processes = dict[int, int]  # pids, each with its start time

DYING_S = 10.0
_POLL_S = 0.005


def identified(pids: Iterable[int]) -> Processes:
    return {pid: started for pid in pids if (started := procfs.start_time(pid)) is not None}


def remaining(processes: Processes) -> Processes:
    return {pid: started for pid, started in processes.items() if procfs.remains(pid, started)}


def send(processes: Processes, *signals: signal.Signals) -> None:
    for pid, started in processes.items():
        with suppress(OSError):
            for number in signals if procfs.remains(pid, started) else ():
                os.kill(pid, number)


def await_end(processes: Processes, give_up: Callable[[], bool]) -> Processes:
    """Wait for the processes to give up all that they hold, and return those that have not."""
    while (processes := remaining(processes)) and not give_up():
        time.sleep(_POLL_S)
    return processes


def kill(find: Callable[[], Processes], give_up: Callable[[], bool]) -> Processes:
    """Kill what `find` returns until it returns nothing. Return those that would not die."""
    while processes := remaining(find()):
        send(processes, signal.SIGKILL)
        if left := await_end(processes, give_up):
            return left
    return {}


def kill_trees(roots: Iterable[int], patience_s: float = DYING_S) -> Processes:
    """Kill these and all below them, and return those that would not die in that time."""
    deadline, found = time.monotonic() + patience_s, identified(roots)
    stopped: Processes = {}
    # Stopped first: a child that was forked as its parent died could no longer be found.
    while new := {pid: started for pid, started in found.items() if pid not in stopped}:
        send(new, signal.SIGSTOP)
        stopped |= new
        found = identified(procfs.descendants(*remaining(stopped)))
    return kill(lambda: stopped, lambda: time.monotonic() > deadline)
