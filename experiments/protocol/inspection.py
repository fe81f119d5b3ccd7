"""Say which of the things that ckptscope leans on a libcuda has, from its file alone."""

import re
from dataclasses import dataclass
from pathlib import Path

from ckptscope.checkpoint.driver import backends
from ckptscope.experiments.protocol.library import Library, open_libcuda
from ckptscope.tracer import host

# What the shim redirects. Of the names in one group, one is enough.
IMPORTS = ("ioctl", "read", "write", "mmap or mmap64", "munmap", "memcpy or memmove")
CHECKPOINT_API = tuple(
    f"cuCheckpointProcess{verb}"
    for verb in ("GetState", "GetRestoreThreadId", "Lock", "Checkpoint", "Restore", "Unlock")
)
# What the direct path replaces in libcuda's table, and what else it calls. A test holds these to
# shims/direct/cuda.h.
STUBS = [
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemFreeAsync",
    "cuMemFreeAsync_ptsz",
    "cuMemGetAddressRange_v2",
    "cuMemCreate",
    "cuMemRelease",
    "cuMemMap",
    "cuMemSetAccess",
    "cuMemUnmap",
    "cuMemRetainAllocationHandle",
    "cuMemGetAllocationPropertiesFromHandle",
    "cuMemExportToShareableHandle",
    "cuMemGetHandleForAddressRange",
    "cuMulticastBindMem",
    "cuMulticastBindAddr",
    "cuPointerSetAttribute",
    "cuPointerGetAttribute",
    "cuPointerGetAttributes",
    "cuIpcGetMemHandle",
    "cuIpcOpenMemHandle",
    "cuIpcOpenMemHandle_v2",
    "cuIpcCloseMemHandle",
    "cuMemImportFromShareableHandle",
    "cuMulticastCreate",
    "cuCtxEnablePeerAccess",
    "cuCtxDestroy",
    "cuCtxDestroy_v2",
    "cuCtxDetach",
    "cuDevicePrimaryCtxRelease",
    "cuDevicePrimaryCtxRelease_v2",
    "cuDevicePrimaryCtxReset",
    "cuDevicePrimaryCtxReset_v2",
]
CALLED = [
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuCtxGetDevice",
    "cuCtxGetFlags",
    "cuCtxGetId",
    "cuCtxSynchronize",
    "cuDeviceGetAttribute",
    "cuDeviceGetCount",
    "cuDeviceGetUuid",
    "cuDevicePrimaryCtxGetState",
    "cuDevicePrimaryCtxRetain",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventQuery",
    "cuEventRecord",
    "cuLaunchKernel",
    "cuMemAddressFree",
    "cuMemAddressReserve",
    "cuMemcpyDtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuMemGetAccess",
    "cuMemGetAllocationGranularity",
    "cuMemGetInfo_v2",
    "cuMemHostGetDevicePointer_v2",
    "cuMemHostRegister_v2",
    "cuMemHostUnregister",
    "cuMemsetD32Async",
    "cuModuleGetFunction",
    "cuModuleLoadData",
    "cuModuleUnload",
    "cuStreamCreate",
    "cuStreamDestroy_v2",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuThreadExchangeStreamCaptureMode",
]
# These would pass the driver's lock, and answer wrongly about memory that is away.
_NEVER_WAITING = ("cuMemGetAccess", "cuPointerGetAttribute", "cuPointerGetAttributes")
# The gate leads the whole API through itself, but for two functions that have never been stubs.
_GATED = re.compile(r"cu(?!EGLApiInit$|MemGetAttribute(_|$))[A-Z].*")
UNKNOWN = {
    "pipe_protocol": "Whether it speaks the pipe protocol that ckptscope does",
    "staging_buffer": "Whether it maps and fills its staging buffer as the accelerator expects",
    "lock": "Whether its lock lets the service thread call CUDA, as the direct path needs",
    "kernel_driver": "Which kernel drivers it runs on",
}
_ADVICE = {
    "595": "On this branch, killing a restored process is reported to hang the host "
    "(NVIDIA/cuda-checkpoint issue 53).",
}


@dataclass(frozen=True)
class Requirement:
    """What one feature needs. Each thing is there (True), missing (False) or unknown (None)."""

    feature: str
    present: bool | None
    items: dict[str, bool | None]

    @classmethod
    def of(cls, feature: str, items: dict[str, bool | None]) -> "Requirement":
        found = set(items.values())
        return cls(feature, False if False in found else None if None in found else True, items)


@dataclass(frozen=True)
class Inspection:
    path: str
    libcuda: str | None
    version_from: str | None  # "contents" or "name"
    build_id: str | None
    machine: str
    known_branch: bool | None  # whether the pipe is used without a `protocol check`
    needs: dict[str, Requirement]
    unknown: dict[str, str]
    warnings: list[str]


def _stub(library: Library, name: str) -> bool | None:
    if name not in library.exports:
        return False
    return library.stub_slot(name) is not None if library.machine == "EM_X86_64" else None


def _stubs(library: Library) -> dict[str, bool | None]:
    """Name the functions that we hook, and any other that the gate could not hold."""
    others = (name for name in library.exports if _GATED.fullmatch(name))
    odd = sorted(name for name in others if _stub(library, name) is False)
    asked = (name for name in _NEVER_WAITING if name in library.exports)
    return {name: _stub(library, name) for name in (*STUBS, *asked, *odd)}


def inspect(path: Path) -> Inspection:
    """Read the file without running any of it. Raises `Error` unless it is a whole libcuda."""
    with open_libcuda(path) as library:
        slots = library.import_slots()
        needs = {
            "imports": Requirement.of(
                "tracing and the accelerator",
                {group: not slots.isdisjoint(group.split(" or ")) for group in IMPORTS},
            ),
            "checkpoint_api": Requirement.of(
                "the api backend", {name: name in library.exports for name in CHECKPOINT_API}
            ),
            "stubs": Requirement.of("the direct path", _stubs(library)),
            "driver_api": Requirement.of(
                "the direct path",
                {name: name in library.exports for name in CALLED},
            ),
        }
    inside, named = host.version_inside(str(path)), host.version_in_name(str(path))
    version = inside or named
    warnings = [
        f"The file's name says {named}, but it holds {inside}."
        if named and named != version
        else "",
        _ADVICE.get((version or "").partition(".")[0], ""),
    ]
    return Inspection(
        path=str(path),
        libcuda=version,
        version_from="contents" if inside else "name" if named else None,
        build_id=library.build_id,
        machine=library.machine.removeprefix("EM_").lower(),
        known_branch=backends.is_known(version) if version else None,
        needs=needs,
        unknown=UNKNOWN,
        warnings=list(filter(None, warnings)),
    )
