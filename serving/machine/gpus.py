"""This machine's GPUs and host RAM, as the scheduler wants them."""

import os
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ckptscope.checkpoint.admission import gpuroom, hostroom
from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.errors import Error
from ckptscope.serving.machine.server import Server
from ckptscope.text import MIB

NOISE = 8 * MIB  # free memory moves by less than this with nobody coming or going

_HANGS_THE_HOST = 595
_CUDA_PATIENCE_S = 60
_LIST_GPUS = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
assert not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count))
for device in range(count.value):
    assert not cuda.cuDeviceGetUuid(raw, device)
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""
_HEADROOM_SHARE = 0.005
_HOST_RAM_SHARE = 0.75  # the servers need the rest for themselves


def visible() -> list[nvml.Gpu]:
    """Return the GPUs that we may use: those that CUDA_VISIBLE_DEVICES names, or else all."""
    gpus = [gpu for gpu in nvml.gpus() if gpu.uuid and gpu.free_bytes is not None]
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    words = list(dict.fromkeys(word.strip() for word in named.split(",")))
    # CUDA numbers GPUs as NVML does only if they are all of one kind, or if it is told to.
    is_told = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if any(map(str.isdecimal, words)) and len({gpu.name for gpu in gpus}) > 1 and not is_told:
        words = _ask_cuda()
    return [
        gpu
        for word in words
        for gpu in gpus
        if word == str(gpu.number) or (word.startswith("GPU-") and gpu.uuid.startswith(word))
    ]


def _ask_cuda() -> list[str]:
    """The UUIDs of the GPUs that CUDA sees. A child asks, so that the gateway never loads it."""
    command = [sys.executable, "-I", "-S", "-c", _LIST_GPUS]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_CUDA_PATIENCE_S, check=True)
    except (OSError, subprocess.SubprocessError):
        raise Error(
            "This machine's GPUs differ, so only CUDA knows which ones the numbers in "
            "CUDA_VISIBLE_DEVICES mean, and it does not say. Name them by their UUIDs, or set "
            "CUDA_DEVICE_ORDER=PCI_BUS_ID."
        ) from None
    return done.stdout.decode().split()


def ending_may_hang_the_host() -> bool:
    """Return whether a restored process must leave the GPU before it ends, on this driver."""
    return (nvml.driver_version() or "").startswith(f"{_HANGS_THE_HOST}.")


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


def owners(servers: Iterable[Server], gpus: Sequence[nvml.Gpu]) -> dict[int, Server]:
    """Return the server of each process that NVML lists, if it is one of these servers'."""
    roots: dict[int, Server] = {}
    for server in servers:
        if record := server.record:
            roots |= dict.fromkeys((*server.roots, *record.outside), server)
    found = {}
    for listed in {pid for gpu in gpus for pid in gpu.used_by}:
        pid = listed
        while pid not in roots and (stat := procfs.stat(pid)):
            pid = stat.parent
        if pid in roots:
            found[listed] = roots[pid]
    return found


def used_by(servers: Iterable[Server], gpus: Sequence[nvml.Gpu]) -> dict[Server, int]:
    """Return what each server holds on its fullest GPU, if NVML lists any of it."""
    held: dict[Server, Counter[str]] = defaultdict(Counter)
    owner = owners(servers, gpus)
    for gpu in gpus:
        for pid in gpu.used_by.keys() & owner.keys():
            held[owner[pid]][gpu.uuid] += gpu.used_by[pid]
    return {server: max(amounts.values()) for server, amounts in held.items()}
