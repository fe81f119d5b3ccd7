"""What the machine gives a process to checkpoint with: cores, huge pages and disks."""

import ctypes
import os

from ckptscope.checkpoint.host import cgroups, procfs

HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"
_IN_MEMORY = (0x01021994, 0x858458F6)  # statfs types: tmpfs and ramfs


def usable_cores(pid: int) -> int:
    """Return how many cores the process may use, by its affinity and its CPU quota."""
    allowed = len(os.sched_getaffinity(pid))
    return min(allowed, cgroups.quota_cores(pid) or allowed)


def huge_page_mode() -> str | None:
    """Return the machine's setting of transparent huge pages, such as `madvise`."""
    return procfs.read(HUGE_PAGES).partition("[")[2].partition("]")[0] or None


def is_denied_huge_pages(pid: int) -> bool:
    """Return whether the process has set or inherited PR_SET_THP_DISABLE."""
    return procfs.status(pid).get("THP_enabled") == "0"


def is_in_memory(fd: int) -> bool:
    """Return whether an open file is on a file system that is itself kept in RAM."""
    answer = (ctypes.c_ulong * 32)()
    ctypes.CDLL(None).fstatfs(fd, answer)
    return answer[0] & 0xFFFFFFFF in _IN_MEMORY
