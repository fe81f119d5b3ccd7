"""Refuse a checkpoint whose image would not fit in host memory: the OOM killer would come."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from ckptscope.checkpoint.admission import needs
from ckptscope.checkpoint.coordination import ledger
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.pipe import GiveUp
from ckptscope.checkpoint.errors import NoRoom
from ckptscope.checkpoint.host import cgroups, nvml, procfs
from ckptscope.checkpoint.shim import channel, orders
from ckptscope.text import MIB, size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.checkpoint.shim.status import ShimStatus

MACHINE = "this machine"
_OVERHEAD = 10 * MIB  # the staging buffer is this much larger than the GPU footprint
_SPILL_WINDOW = 384 * MIB  # the most of its allowance that the shim uses to page the file
_POLL_S = 0.1


def rooms(pid: int) -> dict[str, int]:
    """Free bytes under each limit that binds the process."""
    kib = procfs.numbers("/proc/meminfo")
    swap = kib.get("SwapFree", 0) << 10
    found = {MACHINE: (kib["MemAvailable"] << 10) + swap} if "MemAvailable" in kib else {}
    for folder in cgroups.folders(pid, "memory"):
        if (room := cgroups.memory_room(folder, swap)) is not None:
            found[f"cgroup {folder}"] = room
    return found


def _why_no_spill(
    client: Client, shim: ShimStatus, image: int, taken: Counter[str], reserve: bool
) -> str | None:
    """With `reserve`, the shim sets the space aside. Otherwise we look, and add it to `taken`."""
    from ckptscope.checkpoint.admission import spillroom

    if reserve:
        try:
            answer = channel.ask_by(client, orders.reserve_spill(image))
        except channel.OrderFailed as failure:
            return failure.why
        return None if answer else "the shim did not answer"
    length = image - shim.ram_limit + min(shim.ram_limit, _SPILL_WINDOW)
    if isinstance(disk := spillroom.disk_for(client.pid, shim.spill_folder, length), str):
        return disk
    if taken[disk.name] + length > disk.free_bytes:
        return "the disk of its spill folder is too full"
    taken[disk.name] += length
    return None


def _need(
    client: Client, image: int, taken: Counter[str], remarks: list[str], reserve: bool
) -> int:
    """Return the host memory that an image takes.

    A kept buffer does not lower it: its pages are lazily freed, so they count as room already.
    """
    shim = channel.ask_by(client)
    if not shim:
        return image
    if shim.direct.enabled and not shim.direct.why_not:
        # Zeros and unchanged chunks take nothing, and that path fails safely if memory is short.
        on_gpu = shim.direct.tracked_bytes - sum(shim.direct.away.values())
        image = max(_OVERHEAD, image - on_gpu)
    if not shim.fast or shim.invalid_setting:
        return image
    if shim.skip_zeros:  # the size is only an upper bound then
        return 0
    if not shim.ram_limit or image <= shim.ram_limit:
        return image
    if why := _why_no_spill(client, shim, image, taken, reserve):
        remarks.append(f" Process {client.pid} cannot spill: {why}.")
        return image
    return shim.ram_limit


def check(
    clients: Sequence[Client],
    gpus: Sequence[nvml.Gpu],
    claimed: Mapping[str, int] | None = None,
    reserve: bool = False,
) -> Counter[str]:
    """Raise `NoRoom` unless the images fit beside what is `claimed`. Return what they will take.

    A process that NVML does not list has an unknown size, and passes. With `reserve`, the
    processes must be locked, and set aside the disk space for their spill files.
    """
    taken, remarks = Counter(claimed or {}), list[str]()
    free: dict[str, int] = {}
    bound = defaultdict(list)
    for client in clients:
        if held := needs.held(client.pid, gpus):
            need = _need(client, sum(held.values()) + _OVERHEAD, taken, remarks, reserve)
            for limit, room in rooms(client.pid).items():
                free[limit] = room
                taken[limit] += need
                bound[limit].append(client.pid)
    ours = taken - Counter(claimed or {})
    for limit, pids in bound.items():
        if ours[limit] and taken[limit] > free[limit]:
            others = taken[limit] - ours[limit]
            raise NoRoom(
                f"Cannot checkpoint {', '.join(map(str, pids))}: that takes {size(ours[limit])} "
                f"of host memory and {limit} has {size(free[limit])} left"
                f"{f', with {size(others)} promised to other checkpoints' if others else ''}."
                f"{''.join(remarks)} Nothing was changed. Free some memory or raise the limit, or "
                "let the accelerator spill to a disk.",
                options=["force"],
                pids=pids,
            )
    return ours


@contextmanager
def admitted(
    clients: Sequence[Client], gpus: Sequence[nvml.Gpu], give_up: GiveUp
) -> Iterator[None]:
    """Checkpoint the `clients` in this block. Their memory and disk are claimed until it ends."""
    deadline = time.monotonic() + ledger.CLAIM_PATIENCE_S
    with ExitStack() as stack:
        while True:
            try:
                with ledger.claims(give_up) as claimed:
                    amounts = check(clients, gpus, claimed, reserve=True)
                    stack.enter_context(ledger.claim(amounts, clients))
                break
            except NoRoom:
                if not claimed or time.monotonic() > deadline or give_up():
                    raise
            # It is worth waiting only if the claims are what is in the way.
            check(clients, gpus, reserve=True)
            time.sleep(_POLL_S)
        yield
