"""Whether a process's service thread is there, may be spoken to, and can run."""

import os
import time

from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.errors import NoProcess, NotOurs, Unreachable
from ckptscope.checkpoint.host import cgroups, procfs

_TRACER_SAMPLES = 50  # 10 ms apart: under strace a thread stops often, but never for long


def died(pid: int) -> NoProcess:
    return NoProcess(
        f"Process {pid} died before it answered. If it was not killed on purpose, "
        "look for the out-of-memory killer in `dmesg`."
    )


def alive(pid: int, tid: int | None = None) -> procfs.Stat:
    now = procfs.stat(pid, tid)
    if now is None or now.is_ending:
        raise died(pid)
    return now


def check_not_dying(pid: int, tid: int) -> None:
    """Wait a second for a death to show: a process's descriptors close before its threads end."""
    for _ in range(50):
        alive(pid, tid)
        time.sleep(0.02)


def check_runs(pid: int, tid: int) -> None:
    """Only this thread matters: CRIU holds all the others."""
    if alive(pid, tid).state == "T":
        raise Unreachable(
            f"Process {pid} is stopped, so it cannot answer. Continue it with `kill -CONT {pid}`."
        )
    if cgroups.is_frozen(pid):
        raise Unreachable(
            f"Process {pid} is in a frozen cgroup, so it cannot answer. Unpause its container."
        )
    for _ in range(_TRACER_SAMPLES):
        if alive(pid, tid).state != "t":
            return
        time.sleep(0.01)
    raise Unreachable(
        f"The service thread of process {pid} is held by a debugger (pid "
        f"{procfs.status(tid).get('TracerPid')}), so it cannot answer. Let it continue, or detach."
    )


def no_permission(pid: int) -> Unreachable:
    owner = procfs.status(pid).get("Uid", "unknown").split()[0]
    if owner == str(os.geteuid()):
        why = "is not dumpable, or has a group or a capability that we lack. Run"
    else:
        why = f"belongs to user {owner}. Run as that user, or"
    return NotOurs(
        f"No permission to open the pipes of process {pid}, which {why} as root with "
        "CAP_SYS_PTRACE and CAP_DAC_OVERRIDE.",
    )


def check_permission(pid: int, thread: service.ServiceThread) -> None:
    try:
        os.stat(f"/proc/{pid}/fd/{thread.write_fd}")
    except PermissionError:
        alive(pid, thread.tid)
        raise no_permission(pid) from None
    except OSError:
        alive(pid, thread.tid)


def check_answerable(pid: int) -> None:
    """Say why NVIDIA's client failed, if /proc knows. A dying process takes a moment to show it."""
    time.sleep(0.05)
    alive(pid)
    check_permission(pid, service.service_thread(pid))
