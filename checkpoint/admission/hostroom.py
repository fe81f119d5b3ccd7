"""Refuse a checkpoint whose image would not fit in host memory: the OOM killer would come."""

import os
from collections import defaultdict
from collections.abc import Sequence

from ckptscope.checkpoint.admission import needs
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.errors import NoRoom
from ckptscope.checkpoint.host import cgroups, nvml, procfs
from ckptscope.text import MIB, size

MACHINE = "this machine"
_OVERHEAD = 10 * MIB  # the staging buffer is this much larger than the GPU footprint


def rooms(pid: int) -> dict[str, int]:
    """Free bytes under each limit that binds the process."""
    kib = procfs.numbers("/proc/meminfo")
    swap = kib.get("SwapFree", 0) << 10
    found = {MACHINE: (kib["MemAvailable"] << 10) + swap} if "MemAvailable" in kib else {}
    for folder in cgroups.folders(pid, "memory"):
        if (room := cgroups.memory_room(folder, swap)) is not None:
            found[f"cgroup {folder}"] = room
    return found


def _can_spill(pid: int, folder: str, length: int) -> bool:
    """If it cannot, the shim keeps the whole image in memory."""
    if procfs.status(pid).get("TracerPid", "0") != "0":  # under CRIU nothing is spilled
        return False
    try:
        disk = os.statvfs(f"/proc/{pid}/{'root' if folder.startswith('/') else 'cwd'}/{folder}")
    except OSError:
        return False
    return length <= disk.f_bavail * disk.f_frsize


def _with_shim(client: Client, image: int) -> int:
    shim = client.shim()
    if not shim or not shim.fast or shim.invalid_setting:
        return image
    if shim.skip_zeros:  # the size is only an upper bound then
        return 0
    if shim.ram_limit and _can_spill(client.pid, shim.spill_folder, image - shim.ram_limit):
        image = min(image, shim.ram_limit)
    return max(0, image - shim.kept_bytes)


def check(clients: Sequence[Client], gpus: Sequence[nvml.Gpu]) -> None:
    """A process that NVML does not list has an unknown size, and passes."""
    images = {c: sum(h.values()) + _OVERHEAD for c in clients if (h := needs.held(c.pid, gpus))}
    free: dict[str, int] = {}
    bound = defaultdict(list)
    for client in images:
        for limit, room in rooms(client.pid).items():
            free[limit] = room
            bound[limit].append(client)
    for limit, members in bound.items():
        if sum(images[client] for client in members) <= free[limit]:
            continue
        if (need := sum(_with_shim(client, images[client]) for client in members)) > free[limit]:
            raise NoRoom(
                f"Cannot checkpoint {', '.join(str(client.pid) for client in members)}: that takes "
                f"{size(need)} of host memory and {limit} has {size(free[limit])} left. Nothing "
                "was changed. Free some memory or raise the limit, or let the accelerator spill.",
                options=["force"],
            )
