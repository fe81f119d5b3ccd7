"""How a process in other namespaces sees its own pid and its clocks."""

import time

from ckptscope.checkpoint.host import procfs


def own_pid(pid: int) -> int:
    """Return the pid that the process has in its own namespace."""
    return int(procfs.status(pid).get("NSpid", str(pid)).split()[-1])


def clock_ahead_ns(pid: int, clock: str) -> int:
    """Return how far its `monotonic` or `boottime` clock is ahead of ours.

    A replica's clocks go on from where they stood at the save, in a time namespace.
    """

    def offset(of: int | str) -> int:
        number = str(getattr(time, f"CLOCK_{clock.upper()}"))
        rows = (line.split() for line in procfs.lines(f"/proc/{of}/timens_offsets"))
        return sum(int(s) * 10**9 + int(ns) for name, s, ns in rows if name in (clock, number))

    return offset(pid) - offset("self")
