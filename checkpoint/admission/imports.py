"""Refuse to checkpoint processes whose shared GPU memory could not be brought back.

The driver does checkpoint a process that has imported memory, and can then never restore it. The
kernel module says how much a process has imported, by either API, so that needs no shim. On the
direct path the shim gives imports up and makes them anew, and knows when it cannot.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from functools import cache

from ckptscope.checkpoint.errors import Shared
from ckptscope.checkpoint.host import native, procfs
from ckptscope.checkpoint.host.cheap_typing import NamedTuple
from ckptscope.errors import Error
from ckptscope.text import size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.checkpoint.shim.status import SharingStatus, ShimStatus

REMEDY = (
    "Start every process that shares the memory with `ckptscope run --direct` and suspend them "
    "together, or have them close their IPC handles and NCCL communicators first"
)
# As in shims/guard/survey.h.
_REASON_ROOM, _MAX_NEIGHBOURS = 120, 256
_NEIGHBOUR = struct.Struct("I4xQQ")


class Neighbour(NamedTuple):
    """Another process on the same GPUs."""

    pid: int
    held_bytes: int
    imported_bytes: int


class Imports(NamedTuple):
    imported_bytes: int
    why_unsure: str  # there may be more, unless this is empty
    neighbours: list[Neighbour]


@cache
def _survey() -> ctypes.CDLL:
    library = ctypes.CDLL(native.find("libsurvey.so"))
    library.imported_bytes.restype = ctypes.c_uint64
    return library


def of(pid: int) -> Imports:
    failure = ctypes.create_string_buffer(_REASON_ROOM)
    end = _MAX_NEIGHBOURS * _NEIGHBOUR.size
    table = ctypes.create_string_buffer(end + 8)
    amount = _survey().imported_bytes(pid, failure, table)
    (count,) = struct.unpack_from("I", table, end)
    rows = _NEIGHBOUR.iter_unpack(table.raw[: count * _NEIGHBOUR.size])
    return Imports(amount, failure.value.decode(), [*map(Neighbour._make, rows)])


def _has_events_of(importer: int, owner: int) -> bool:
    """PyTorch sends an event with each tensor, and the file of those is named for their maker."""
    with suppress(Error, OSError):
        paths = (mapping.path for mapping in procfs.mappings(importer))
        files = (path.split(".") for path in paths if path.startswith("/dev/shm/cuda.shm."))
        return any(parts[3:4] == [f"{owner:x}"] for parts in files)
    return False


def _importer_of(pid: int, found: Imports, job: Container[int]) -> int | None:
    """Return a process outside the job that must have imported from it, if that can be told.

    The kernel module does not say whose memory an import is, and only a shim knows of exports.
    """
    outside = [each for each in found.neighbours if each.pid not in job]
    for importer in (each for each in outside if each.imported_bytes):
        could_own = [each for each in outside if each is not importer and each.held_bytes]
        if not (could_own or found.why_unsure) or _has_events_of(importer.pid, pid):
            return importer.pid
    return None


def obstacle(pid: int, shim: ShimStatus | None, job: Container[int]) -> str | None:
    """Return a sentence on why the process must not be checkpointed with `job`, if it must not."""
    found = None if shim and shim.sharing.pid else of(pid)
    if found and found.imported_bytes:
        return (
            f"Process {pid} has imported {size(found.imported_bytes)} of GPU memory from another "
            "process, and the driver could never restore it."
        )
    if shim and shim.sharing.obstacle:
        return f"Process {pid} could not be brought back: {shim.sharing.obstacle}."
    if found and (importer := _importer_of(pid, found, job)):
        return (
            f"Process {importer}, outside the job, has imported GPU memory from it, and would be "
            f"cut off by a checkpoint of {pid}."
        )
    return None


def outsiders(sharing: SharingStatus, job: Iterable[SharingStatus]) -> list[int]:
    """Return a process's peers that are not in the job."""
    return sorted({*sharing.owners, *sharing.importers} - {member.pid for member in job})


def describe_outsiders(pid: int, others: Iterable[int]) -> str:
    listed = " and ".join(f"process {other}" for other in others)
    return f"Process {pid} shares GPU memory with {listed}, outside the job."


def refusal(causes: Mapping[int, str]) -> Shared:
    return Shared(f"{' '.join(causes.values())} Nothing was checkpointed. {REMEDY}.", pids=causes)


def check(shims: Mapping[int, ShimStatus | None]) -> None:
    """Raise `Shared` if any of the processes, whose statuses these are, has an obstacle."""
    if causes := {pid: why for pid, shim in shims.items() if (why := obstacle(pid, shim, shims))}:
        raise refusal(causes)


def check_is_whole(shims: Mapping[int, ShimStatus | None]) -> None:
    """Raise `Shared` if any of the processes shares memory with one that is not among them."""
    job = {pid: shim.sharing for pid, shim in shims.items() if shim and shim.sharing.pid}
    found = {pid: outsiders(sharing, job.values()) for pid, sharing in job.items()}
    if causes := {pid: describe_outsiders(pid, others) for pid, others in found.items() if others}:
        raise refusal(causes)
