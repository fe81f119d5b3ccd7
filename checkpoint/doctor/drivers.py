"""The versions of the kernel driver and of libcuda, and what is known of them."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from glob import glob

from ckptscope.checkpoint.doctor.finding import Finding, blocker, ok, unknown, warning
from ckptscope.checkpoint.driver import backends
from ckptscope.checkpoint.host import nvml

_FIRST_WITH_API = 570
_FIRST_WITH_SOME_GPUS = (575, 57, 8)
_HANGS_THE_HOST = 595
# A container's /proc lists only the GPUs that it was given. Its /sys has them all.
HOST_GPUS = ("/sys/bus/pci/drivers/nvidia/*:*", "/proc/driver/nvidia/gpus/*")


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) if part.isdecimal() else 0 for part in version.split("."))


def _with_libcuda(pid: int | None) -> int:
    """Without a process to look at, we load the libcuda that a program started here would get."""
    if pid is None:
        with suppress(OSError):
            ctypes.CDLL("libcuda.so.1")
    return pid or os.getpid()


def _versions(module: str, libcuda: str | None) -> Finding:
    if not libcuda or libcuda == module:
        return ok("driver", f"Version {module}{', and libcuda is the same' if libcuda else ''}.")
    both = f"The kernel driver is {module} and libcuda is {libcuda}"
    if _numbers(libcuda)[0] > _numbers(module)[0]:
        return ok("driver", f"{both}, by NVIDIA's forward compatibility.")
    return warning(
        "driver",
        f"{both}. Only a libcuda of a later branch may differ from the kernel driver.",
        "Use the host's libcuda, not a copy in the image, and restart programs after an upgrade.",
    )


def _protocol(module: str, libcuda: str | None, verdict: bool | None) -> Finding:
    """The pipe is libcuda's, so under forward compatibility its version counts."""
    version = max(module, libcuda or module, key=_numbers)
    if _numbers(module)[0] < _FIRST_WITH_API:
        return blocker(
            "protocol",
            f"Driver {module} has no checkpoint API, and its pipe protocol is not known.",
            f"Upgrade to {_FIRST_WITH_API} or later.",
        )
    if verdict is False:
        detail = "This libcuda failed `protocol check`, so NVIDIA's API is the default."
        return warning("protocol", detail, "`ckptscope protocol capture` shows what has changed.")
    if verdict:
        return ok("protocol", "This libcuda passed `protocol check`.")
    if backends.is_known(version):
        return ok("protocol", f"The branch of {version} is known to speak the pipe protocol.")
    return unknown(
        "protocol",
        f"The pipe protocol of {version} is not built in, so NVIDIA's API is the default.",
        "Run `ckptscope protocol check` once; if it passes, the pipe is used.",
    )


def _some_gpus(module: str, pid: int | None, in_nvml: int) -> Iterator[Finding]:
    if _numbers(module) >= _FIRST_WITH_SOME_GPUS:
        return
    given = len(glob(f"/proc/{pid or 'self'}/root/dev/nvidia[0-9]*")) or in_nvml
    given, in_host = min(given, in_nvml or given), max(len(glob(found)) for found in HOST_GPUS)
    rule = (
        "Before driver 575.57.08, a checkpoint in a container that has only some of the host's "
        "GPUs fails with 800 (operation not permitted)."
    )
    remedy = "Upgrade the driver, or pass all the GPUs in and choose by CUDA_VISIBLE_DEVICES."
    if given < max(in_host, in_nvml):
        here = f"Here {given} of {max(in_host, in_nvml)} can be used."
        yield blocker("visible-gpus", f"{rule} {here}", remedy)
    elif not in_host:
        yield unknown("visible-gpus", f"{rule} The host's GPUs cannot be counted here.", remedy)


def examine(pid: int | None, gpus_in_nvml: int) -> Iterator[Finding]:
    """With `pid`, it is that CUDA process's libcuda and devices that are judged."""
    by_nvml = nvml.driver_version()
    if not (module := by_nvml or backends.module_version()):
        yield blocker(
            "driver",
            "No NVIDIA driver was found.",
            f"Install {_FIRST_WITH_API} or later; in a container, pass the GPU in. "
            "`ckptscope demo` works without one.",
        )
        return
    holder = _with_libcuda(pid)
    libcuda = backends.libcuda_version(holder)
    yield _versions(module, libcuda)
    if not by_nvml:
        yield warning(
            "driver",
            f"The kernel module is {module}, but NVML does not start, so memory is not checked.",
            "Run `nvidia-smi`. If it reports a version mismatch, reload the module or reboot.",
        )
    yield _protocol(module, libcuda, backends.verdict(holder))
    yield from _some_gpus(module, pid, gpus_in_nvml)
    if _HANGS_THE_HOST in (_numbers(version)[0] for version in (module, libcuda or module)):
        yield warning(
            "known-fault",
            "With the 595 branch, killing a restored process while it is on the GPU is reported "
            "to hang the whole host: https://github.com/NVIDIA/cuda-checkpoint/issues/53.",
            "Suspend such a process before you end it, or use 580 or 590.",
        )
