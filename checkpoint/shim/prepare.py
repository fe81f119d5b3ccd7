"""Have the shim do ahead of a checkpoint what it can do while the program runs."""

import time
from dataclasses import dataclass

from ckptscope.checkpoint.coordination.hold import holding
from ckptscope.checkpoint.driver import results
from ckptscope.checkpoint.errors import NoRoom, Refused, WrongState
from ckptscope.checkpoint.host import nvml
from ckptscope.checkpoint.host.log import INFO, log
from ckptscope.checkpoint.shim import channel, orders
from ckptscope.checkpoint.shim.attach import find_shim, shim_status
from ckptscope.checkpoint.shim.codes import Code
from ckptscope.checkpoint.shim.options import Size, byte_count
from ckptscope.checkpoint.shim.status import ShimStatus
from ckptscope.text import MIB, size

_BEYOND_FOOTPRINT = 16 * MIB  # the driver maps about 10 MiB more than NVML reports


@dataclass(frozen=True)
class Prepared:
    """What was made ready for a process's next checkpoint, or given back.

    Attributes:
        pid: The process.
        seconds: How long that took. The program was running meanwhile.
        buffer_bytes: The size of the staging buffer that is now faulted in.
        copied_bytes: The GPU memory of which the direct path now has a copy.
        moved_bytes: How much had to cross the link for that.
        released_bytes: The host memory that was given back.
    """

    pid: int
    seconds: float
    buffer_bytes: int = 0
    copied_bytes: int = 0
    moved_bytes: int = 0
    released_bytes: int = 0


def _accelerated(pid: int) -> ShimStatus:
    if (status := find_shim(pid)) and status.fast:
        return status
    raise Refused(
        f"Process {pid} does not have the accelerator. Add it first.", command="boost", pids=[pid]
    )


def has_direct_path(status: ShimStatus) -> bool:
    """Return whether the direct path would move some of the process's memory."""
    return status.direct.enabled and not status.direct.why_not and status.direct.tracked_bytes > 0


def _expected_image(pid: int, status: ShimStatus) -> int:
    """Return the size of the next staging buffer, or 0 if it is unknown and matters little."""
    direct_bytes = status.direct.tracked_bytes if has_direct_path(status) else 0
    if footprint := sum(gpu.used_by.get(pid, 0) for gpu in nvml.gpus()):
        return max(footprint - direct_bytes, 0) + _BEYOND_FOOTPRINT
    if status.staging_bytes or direct_bytes:
        return status.staging_bytes  # with an image there, the shim will refuse and say why
    raise Refused(
        f"NVML does not say how much GPU memory process {pid} uses, as happens inside some "
        "containers. Give the size yourself.",
        options=["size"],
    )


def await_background(pid: int) -> ShimStatus:
    """Return the shim's status once it has finished clearing, faulting or unmapping."""
    while (status := shim_status(pid)).busy:
        time.sleep(0.01)
    return status


def _order(pid: int, what: str, order: orders.Order) -> ShimStatus:
    try:
        return shim_status(pid, order)
    except channel.OrderFailed as failure:
        if failure.status.guard.ruined:
            raise results.ruined(pid) from None
        problem = f"Cannot {what} in process {pid}: {failure.why}."
        if failure.kind == Code.WRONG_STATE:
            raise WrongState(f"{problem} Resume it first.", command="resume", pids=[pid]) from None
        kind = NoRoom if failure.kind == Code.NO_ROOM else Refused
        raise kind(f"{problem} The program is unharmed.") from None


def prepare(pid: int, length: int | None = None) -> int:
    """Fault in a staging buffer, and return its size once it is ready."""
    status = _accelerated(pid)
    if not (length := length or _expected_image(pid, status)):
        return status.kept_bytes
    _order(pid, f"prepare {size(length)}", orders.prepare(length))
    return await_background(pid).kept_bytes


def _copy_ahead(pid: int) -> tuple[int, int]:
    """Return the bytes of which there is a copy now, and those that crossed the link."""
    status = _accelerated(pid)
    if not has_direct_path(status) or status.store.folder:  # a store takes no copy in RAM
        return 0, 0
    copied = _order(pid, "copy ahead", orders.COPY_AHEAD).direct.outcomes.get("prepare")
    return (copied.total_bytes, copied.moved_bytes) if copied else (0, 0)


def prepare_checkpoint(pid: int, length: Size | None = None) -> Prepared:
    """Copy the direct path's memory ahead, and fault in a staging buffer for the rest."""
    began, wanted = time.monotonic(), None if length is None else byte_count(length)
    with holding([pid]):
        copied, moved = _copy_ahead(pid)
        buffer = prepare(pid, wanted)
    log(INFO, "Process %d has %s copied and %s ready", pid, size(copied), size(buffer))
    return Prepared(pid, time.monotonic() - began, buffer, copied, moved)


def drop_buffer(pid: int) -> int:
    """Give back a prepared or kept buffer and the direct path's idle copy. Return their bytes."""
    if not (before := find_shim(pid)):
        return 0
    after = shim_status(pid, orders.RELEASE)
    return before.kept_bytes + before.direct.host_bytes - after.kept_bytes - after.direct.host_bytes


def release_memory(pid: int) -> Prepared:
    """Undo `prepare_checkpoint`, and give back what was kept from the last cycle."""
    began = time.monotonic()
    with holding([pid]):
        released = drop_buffer(pid)
    return Prepared(pid, time.monotonic() - began, released_bytes=released)
