"""Whether the shim will be able to spill. If it is not, it keeps the whole image in memory."""

from __future__ import annotations

import os
import stat

from ckptscope.checkpoint.host import procfs, resources
from ckptscope.checkpoint.host.cheap_typing import NamedTuple

_CAP_DAC_OVERRIDE = 1 << 1


class Disk(NamedTuple):
    name: str  # the same for every folder on it
    free_bytes: int


def _file_size_limit(pid: int) -> float:
    for line in procfs.lines(f"/proc/{pid}/limits"):
        if line.startswith("Max file size") and (soft := line.split()[3]).isdecimal():
            return int(soft)
    return float("inf")


def _may_write(status: dict[str, str], folder: os.stat_result) -> bool:
    """Judge by the process's own rights, since ours may be root's."""
    if int(status.get("CapEff", "0"), 16) & _CAP_DAC_OVERRIDE:
        return True
    groups = [status["Gid"].split()[-1], *status.get("Groups", "").split()]
    if status["Uid"].split()[-1] == str(folder.st_uid):
        needed = stat.S_IWUSR | stat.S_IXUSR
    elif str(folder.st_gid) in groups:
        needed = stat.S_IWGRP | stat.S_IXGRP
    else:
        needed = stat.S_IWOTH | stat.S_IXOTH
    return folder.st_mode & needed == needed


def disk_for(pid: int, folder: str, length: int) -> Disk | str:
    """Return the disk on which the process can make a file of that length, or why it cannot."""
    status = procfs.status(pid)
    if status.get("TracerPid", "0") != "0":
        return "nothing is spilled under a tracer such as CRIU"
    if length > _file_size_limit(pid):
        return "the spill file would pass its limit on file size"
    path = f"/proc/{pid}/{'root' if folder.startswith('/') else 'cwd'}/{folder}"
    try:
        if "Uid" in status and not _may_write(status, os.stat(path)):
            return "it may not write in its spill folder"
        fd = os.open(path, os.O_TMPFILE | os.O_RDWR, 0o600)
    except OSError as error:
        return f"no file can be made in its spill folder ({error.strerror})"
    try:
        if resources.is_in_memory(fd):
            return "its spill folder is itself in memory"
        disk = os.statvfs(fd)
        return Disk(f"disk {os.fstat(fd).st_dev}", disk.f_bavail * disk.f_frsize)
    finally:
        os.close(fd)
