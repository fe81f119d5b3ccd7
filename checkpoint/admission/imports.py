"""Refuse to checkpoint a process that holds GPU memory of another process.

The driver does checkpoint it, and can then never restore it. The kernel module says how much a
process has imported, by either API, so this needs no shim.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from functools import cache

from ckptscope.checkpoint.errors import Shared
from ckptscope.checkpoint.host import native
from ckptscope.checkpoint.host.cheap_typing import NamedTuple
from ckptscope.text import size

REMEDY = (
    "Have the program close its IPC handles and NCCL communicators first. On the direct path it "
    "can be parked instead, which keeps its context"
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


def describe(pid: int, imported_bytes: int) -> str:
    return (
        f"Process {pid} has imported {size(imported_bytes)} of GPU memory from another process, "
        "and the driver could never restore it."
    )


def check(pids: Iterable[int]) -> None:
    """Raise `Refused` if any of the processes has imported memory."""
    found = {pid: amount for pid in pids if (amount := of(pid).imported_bytes)}
    if found:
        causes = " ".join(describe(*each) for each in found.items())
        raise Shared(f"{causes} Nothing was checkpointed. {REMEDY}.", pids=found)
