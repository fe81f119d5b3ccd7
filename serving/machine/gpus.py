"""This machine's GPUs and host RAM, as the scheduler wants them."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from ckptscope.checkpoint.admission import gpuroom, hostroom
from ckptscope.checkpoint.host import nvml, procfs

_HEADROOM_SHARE = 0.005
_HOST_RAM_SHARE = 0.75  # the servers need the rest for themselves


def visible() -> list[nvml.Gpu]:
    """Return the GPUs that we may use: those that CUDA_VISIBLE_DEVICES names, or else all."""
    gpus = [gpu for gpu in nvml.gpus() if gpu.uuid and gpu.free_bytes is not None]
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    return [
        gpu
        for word in dict.fromkeys(word.strip() for word in named.split(","))
        for gpu in gpus
        if word == str(gpu.number) or (word.startswith("GPU-") and gpu.uuid.startswith(word))
    ]


def total(gpu: nvml.Gpu) -> int:
    """Return the bytes that programs could have of the GPU if it were empty."""
    return (gpu.free_bytes or 0) + (gpu.taken_bytes or sum(gpu.used_by.values()))


def headroom(gpus: Sequence[nvml.Gpu]) -> int:
    """Return the bytes to leave free on each GPU, if the configuration does not say."""
    most_free = max((gpu.free_bytes or 0 for gpu in gpus), default=0)
    return max(gpuroom.MARGIN, int(_HEADROOM_SHARE * most_free))


def host_ram() -> int:
    """Return the bytes that images may take of host RAM, if the configuration does not say."""
    return int(_HOST_RAM_SHARE * min(hostroom.rooms(os.getpid()).values(), default=0))


def used_by(roots: Collection[int], gpus: Sequence[nvml.Gpu]) -> dict[int, int]:
    """Return what each process tree holds on its fullest GPU, if NVML lists any of it."""
    trees: dict[int, Counter[str]] = defaultdict(Counter)
    for gpu in gpus:
        for pid, amount in gpu.used_by.items():
            while pid not in roots and (found := procfs.stat(pid)):
                pid = found.parent
            if pid in roots:
                trees[pid][gpu.uuid] += amount
    return {root: max(amounts.values()) for root, amounts in trees.items()}
