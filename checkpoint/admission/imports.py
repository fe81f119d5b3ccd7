"""Refuse to checkpoint processes whose shared GPU memory could not be brought back.

The driver does checkpoint a process that has imported memory, and can then never restore it. The
kernel module says how much a process has imported, by either API, so that needs no shim. On the
direct path the shim gives imports up and makes them anew, and knows when it cannot.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping
from functools import cache

from ckptscope.checkpoint.errors import Shared
from ckptscope.checkpoint.host import native
from ckptscope.checkpoint.host.cheap_typing import NamedTuple
from ckptscope.text import size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.checkpoint.shim.status import SharingStatus, ShimStatus

REMEDY = (
    "Start every process that shares the memory with `ckptscope run --direct` and suspend them "
    "together, or have them close their IPC handles and NCCL communicators first"
)
_REASON_ROOM = 120  # as in shims/guard/survey.h


class Imports(NamedTuple):
    imported_bytes: int
    why_unsure: str  # there may be more, unless this is empty


@cache
def _survey() -> ctypes.CDLL:
    library = ctypes.CDLL(native.find("libsurvey.so"))
    library.imported_bytes.restype = ctypes.c_uint64
    return library


def of(pid: int) -> Imports:
    failure = ctypes.create_string_buffer(_REASON_ROOM)
    return Imports(_survey().imported_bytes(pid, failure), failure.value.decode())


def obstacle(pid: int, shim: ShimStatus | None) -> str | None:
    """Return a sentence on why the process must not be checkpointed, if it must not."""
    if shim and shim.sharing.obstacle:
        return f"Process {pid} could not be brought back: {shim.sharing.obstacle}."
    if (shim and shim.sharing.pid) or not (amount := of(pid).imported_bytes):
        return None
    return (
        f"Process {pid} has imported {size(amount)} of GPU memory from another process, "
        "and the driver could never restore it."
    )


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
    if causes := {pid: why for pid, shim in shims.items() if (why := obstacle(pid, shim))}:
        raise refusal(causes)


def check_is_whole(shims: Mapping[int, ShimStatus | None]) -> None:
    """Raise `Shared` if any of the processes shares memory with one that is not among them."""
    job = {pid: shim.sharing for pid, shim in shims.items() if shim and shim.sharing.pid}
    found = {pid: outsiders(sharing, job.values()) for pid, sharing in job.items()}
    if causes := {pid: describe_outsiders(pid, others) for pid, others in found.items() if others}:
        raise refusal(causes)
