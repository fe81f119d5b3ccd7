"""Find the service thread that libcuda runs in every CUDA process, and the processes with one."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ckptscope.checkpoint.driver.protocol import service_descriptors
from ckptscope.checkpoint.errors import NoProcess, NotCuda
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.host.cheap_typing import NamedTuple
from ckptscope.errors import UsageError
from ckptscope.text import printable


class ServiceThread(NamedTuple):
    tid: int
    write_fd: int
    read_fd: int


_last_found = procfs.Hints()  # by pid, since an engine has hundreds of threads to go through


def _if_service_thread(pid: int, tid: int) -> ServiceThread | None:
    fds = service_descriptors(procfs.read(f"/proc/{pid}/task/{tid}/comm").rstrip("\n"))
    return ServiceThread(tid, *fds) if fds else None


def find_service_thread(pid: int) -> ServiceThread | None:
    """The oldest thread of that name. One that it starts has its name too, for a moment."""
    if (tid := _last_found.get(pid)) and (found := _if_service_thread(pid, tid)):
        return found
    for tid in procfs.threads(pid):
        if found := _if_service_thread(pid, tid):
            _last_found[pid] = tid
            return found
    return None


def cuda_descendants(pid: int) -> list[int]:
    return [child for child in procfs.descendants(pid) if find_service_thread(child)]


def service_thread(pid: int) -> ServiceThread:
    if thread := find_service_thread(pid):
        return thread
    found = procfs.stat(pid)
    if found is None or found.is_ending:
        raise NoProcess(f"Process {pid} has exited.")
    problem = f"Process {pid} ({printable(found.name)}) is not a CUDA process"
    if users := ", ".join(map(str, cuda_descendants(pid))):
        raise NotCuda(
            f"{problem}. Use one of its children that are: {users}. A job can take the whole tree.",
            options=["tree"],
        )
    maps = procfs.read(f"/proc/{pid}/maps")
    if "/libnvidia-ml.so" in maps and "/libcuda.so" not in maps:
        raise NotCuda(f"{problem}: it only uses NVML, and has no GPU state to checkpoint.")
    raise NotCuda(
        f"{problem}, or has not initialised CUDA yet. `nvidia-smi` lists the ones that are."
    )


def members(pids: Iterable[int], tree: bool) -> list[int]:
    """The processes named by `pids`, or with `tree` every CUDA process at or below them."""
    found = []
    for root in map(procfs.process_of, pids):
        below = [pid for pid in cuda_descendants(root) if pid != os.getpid()] if tree else []
        found += below if below and not find_service_thread(root) else [root, *below]
    if not found:
        raise UsageError("A job needs at least one process.")
    return list(dict.fromkeys(found))
