"""What NVML knows about the GPUs. Whatever it cannot tell us is None or empty, never an error."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from ckptscope.checkpoint.host.cheap_typing import NamedTuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NOT_AVAILABLE = 2**64 - 1
_MAX_PROCESSES = 1024


class Gpu(NamedTuple):
    number: int
    uuid: str
    name: str
    free_bytes: int | None
    used_by: dict[int, int]  # pid, as NVML's namespace has it, to bytes
    link: str | None
    taken_bytes: int | None = None  # by anybody, without what the driver reserves for itself


class Setup(NamedTuple):
    """How a GPU is connected and configured."""

    generation: int | None
    best_generation: int | None
    width: int | None
    best_width: int | None
    persistent: int | None
    mig: bool


class _Memory(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint),
        *((name, ctypes.c_ulonglong) for name in ("total", "reserved", "free", "used")),
    )


class _ProcessInfo(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint),
        ("used", ctypes.c_ulonglong),
        ("instances", ctypes.c_uint * 2),
    )


class _Nvml:
    def __init__(self) -> None:
        try:
            self._library: ctypes.CDLL | None = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            self._library = None

    def call(self, name: str, *args: Any) -> bool:
        function = getattr(self._library, name, None)
        return function is not None and function(*args) == 0

    def text(self, name: str, *args: Any) -> str:
        buffer = ctypes.create_string_buffer(128)
        known = self.call(name, *args, buffer, len(buffer))
        return buffer.value.decode(errors="replace") if known else ""

    def number(self, name: str, *args: Any) -> int | None:
        value = ctypes.c_uint()
        return value.value if self.call(name, *args, ctypes.byref(value)) else None


@contextmanager
def _session() -> Iterator[_Nvml | None]:
    nvml = _Nvml()
    if not nvml.call("nvmlInit_v2"):
        yield None
        return
    try:
        yield nvml
    finally:
        nvml.call("nvmlShutdown")


@contextmanager
def kept_open() -> Iterator[None]:
    """NVML counts its users, so queries inside this block do not pay for starting it again."""
    with _session():
        yield


def _handles(nvml: _Nvml) -> Iterator[tuple[int, ctypes.c_void_p]]:
    for number in range(nvml.number("nvmlDeviceGetCount_v2") or 0):
        handle = ctypes.c_void_p()
        if nvml.call("nvmlDeviceGetHandleByIndex_v2", number, ctypes.byref(handle)):
            yield number, handle


def _free_and_taken(nvml: _Nvml, handle: ctypes.c_void_p) -> tuple[int | None, int | None]:
    memory = _Memory(version=2 << 24 | ctypes.sizeof(_Memory))
    if nvml.call("nvmlDeviceGetMemoryInfo_v2", handle, ctypes.byref(memory)):
        return memory.free, memory.used
    older = (ctypes.c_ulonglong * 3)()  # total, free, used
    known = nvml.call("nvmlDeviceGetMemoryInfo", handle, older)
    return (older[1], older[2]) if known else (None, None)


def _describe(nvml: _Nvml, number: int, handle: ctypes.c_void_p) -> Gpu:
    free, taken = _free_and_taken(nvml, handle)
    processes, count = (_ProcessInfo * _MAX_PROCESSES)(), ctypes.c_uint(_MAX_PROCESSES)
    if not nvml.call(
        "nvmlDeviceGetComputeRunningProcesses_v3", handle, ctypes.byref(count), processes
    ):
        count.value = 0
    # The current generation drops while the GPU idles, so the highest one is what counts.
    generation = nvml.number("nvmlDeviceGetMaxPcieLinkGeneration", handle)
    width = nvml.number("nvmlDeviceGetCurrPcieLinkWidth", handle)
    return Gpu(
        number=number,
        uuid=nvml.text("nvmlDeviceGetUUID", handle),
        name=nvml.text("nvmlDeviceGetName", handle),
        free_bytes=free,
        used_by={p.pid: p.used for p in processes[: count.value] if p.used != _NOT_AVAILABLE},
        link=f"PCIe {generation}.0 x{width}" if generation and width else None,
        taken_bytes=taken,
    )


def gpus() -> list[Gpu]:
    with _session() as nvml:
        return [_describe(nvml, *gpu) for gpu in _handles(nvml)] if nvml else []


def _setup(nvml: _Nvml, handle: ctypes.c_void_p) -> Setup:
    mig, pending = ctypes.c_uint(), ctypes.c_uint()
    nvml.call("nvmlDeviceGetMigMode", handle, ctypes.byref(mig), ctypes.byref(pending))
    return Setup(
        generation=nvml.number("nvmlDeviceGetMaxPcieLinkGeneration", handle),
        best_generation=nvml.number("nvmlDeviceGetGpuMaxPcieLinkGeneration", handle),
        width=nvml.number("nvmlDeviceGetCurrPcieLinkWidth", handle),
        best_width=nvml.number("nvmlDeviceGetMaxPcieLinkWidth", handle),
        persistent=nvml.number("nvmlDeviceGetPersistenceMode", handle),
        mig=bool(mig.value),
    )


def setups() -> dict[int, Setup]:
    """By GPU number."""
    with _session() as nvml:
        return {number: _setup(nvml, handle) for number, handle in _handles(nvml)} if nvml else {}


def lacks_persistence() -> bool:
    """Return whether any GPU is known to have persistence mode off."""
    with _session() as nvml:
        return nvml is not None and any(
            nvml.number("nvmlDeviceGetPersistenceMode", handle) == 0 for _, handle in _handles(nvml)
        )


def minor_numbers() -> dict[str, int | None]:
    """Return the N of each GPU's `/dev/nvidiaN`, by its UUID."""
    with _session() as nvml:
        if not nvml:
            return {}
        return {
            nvml.text("nvmlDeviceGetUUID", handle): nvml.number("nvmlDeviceGetMinorNumber", handle)
            for _, handle in _handles(nvml)
        }


def driver_version() -> str | None:
    with _session() as nvml:
        return (nvml and nvml.text("nvmlSystemGetDriverVersion")) or None
