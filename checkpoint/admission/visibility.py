"""Which of this machine's GPUs a process can see. Its container may number them otherwise."""

import os
from collections.abc import Sequence

from ckptscope.checkpoint.host import nvml, procfs


def _named(listed: str | None, gpus: Sequence[nvml.Gpu], by_number: bool) -> list[nvml.Gpu] | None:
    """Return the GPUs of a list such as `0,GPU-4f3a`, or None unless each word names one."""
    words = [word.strip() for word in (listed or "").split(",")]
    found = [
        gpu
        for number, gpu in enumerate(gpus)
        if (by_number and str(number) in words)
        or any(word.startswith("GPU-") and gpu.uuid.startswith(word) for word in words)
    ]
    return found if len(found) == len(words) else None


def _shares_our_devices(pid: int) -> bool:
    try:
        return os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt")
    except OSError:
        return False


def _by_device_files(pid: int, gpus: Sequence[nvml.Gpu]) -> list[nvml.Gpu] | None:
    """A container is given the files of its own GPUs, under the numbers that the host has."""
    minors = nvml.minor_numbers()
    files = {gpu.uuid: f"/proc/{pid}/root/dev/nvidia{minors.get(gpu.uuid)}" for gpu in gpus}
    return [gpu for gpu in gpus if os.path.exists(files[gpu.uuid])] or None


def _exposed(pid: int, gpus: Sequence[nvml.Gpu]) -> list[nvml.Gpu] | None:
    """Return the GPUs that the process was given, or None if we cannot tell."""
    given = procfs.variable(pid, "NVIDIA_VISIBLE_DEVICES")
    if not _shares_our_devices(pid):
        return _by_device_files(pid, gpus) or _named(given, gpus, by_number=False)
    if given in (None, "all", os.environ.get("NVIDIA_VISIBLE_DEVICES")):
        return list(gpus)
    return _named(given, gpus, by_number=True)


def candidates(pid: int, gpus: Sequence[nvml.Gpu]) -> list[str]:
    """Return the UUID of every GPU that the process may have been using."""
    exposed = _exposed(pid, gpus)
    # CUDA numbers GPUs as NVML does only if they are all of one kind, or if it is told to.
    by_number = exposed is not None and (
        len({gpu.name for gpu in exposed}) == 1
        or procfs.variable(pid, "CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    )
    chosen = _named(procfs.variable(pid, "CUDA_VISIBLE_DEVICES"), exposed or gpus, by_number)
    return [gpu.uuid for gpu in chosen or exposed or gpus]
