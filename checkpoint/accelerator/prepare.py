"""Have the shim fault in a staging buffer before the checkpoint that will need it."""

import time

from ckptscope.checkpoint.accelerator.attach import find_shim, shim_status
from ckptscope.checkpoint.driver import control
from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.host import nvml
from ckptscope.text import MIB, size

_BEYOND_FOOTPRINT = 16 * MIB  # the driver maps about 10 MiB more than NVML reports


def _status(pid: int) -> control.ShimStatus:
    if (status := find_shim(pid)) and status.fast:
        return status
    raise Refused(
        f"Process {pid} does not have the accelerator. Add it with `ckptscope boost --pid {pid}`."
    )


def _expected_image(pid: int, status: control.ShimStatus) -> int:
    if footprint := sum(gpu.used_by.get(pid, 0) for gpu in nvml.gpus()):
        return footprint + _BEYOND_FOOTPRINT
    if status.staging_bytes:
        return status.staging_bytes  # the shim will refuse, and say why
    raise Refused(
        f"NVML does not say how much GPU memory process {pid} uses, as happens inside some "
        "containers. Give the amount with --size."
    )


def await_background(pid: int) -> control.ShimStatus:
    while (status := shim_status(pid)).busy:
        time.sleep(0.01)
    return status


def prepare(pid: int, length: int | None = None) -> int:
    """Returns the buffer's size once it is ready. The program runs on meanwhile."""
    status = _status(pid)
    length = length or _expected_image(pid, status)
    if why := shim_status(pid, {"PREPARE": str(length)}).why_not_prepared:
        remedy = f"; run `ckptscope resume --pid {pid}` first" if status.staging_bytes else ""
        raise Refused(
            f"Cannot prepare {size(length)} in process {pid}: {why}. Nothing was changed{remedy}."
        )
    return await_background(pid).kept_bytes


def release(pid: int) -> int:
    """Returns the bytes that were given back."""
    status = find_shim(pid)
    return status.kept_bytes - shim_status(pid, {"PREPARE": "0"}).kept_bytes if status else 0
