"""What the shim says about the direct path. A shim that predates it says nothing: all is zero."""

from __future__ import annotations

from collections.abc import Mapping

from ckptscope.checkpoint.driver.devicemap import uuid_text
from ckptscope.checkpoint.host.cheap_typing import NamedTuple


class DirectOutcome(NamedTuple):
    """What the direct path did the last time that memory left the GPU, or came back."""

    total_bytes: int  # of GPU memory
    zero_bytes: int
    unchanged_bytes: int  # skipped, because the host's copy had them already
    packed_bytes: int  # of the rest, those that went packed, at their size on the GPU
    moved_bytes: int  # over the link
    duration_ns: int
    transfer_ns: int  # the part of that in which bytes crossed the link
    why_not: str | None  # why it stood aside, or failed


class DirectStatus(NamedTuple):
    enabled: bool
    why_not: str | None  # why it cannot work in this process
    tracked_bytes: int  # GPU memory that it can move, whether it is there now or away
    away: dict[str, int]  # bytes that must be mapped again, by the UUID of their GPU
    parked: bool  # memory is away, and the driver has the process as locked
    host_bytes: int  # of host memory that its copy takes now
    why_not_parked: str | None  # of a PARK in the same message
    why_not_copied: str | None  # of a COPY_AHEAD in the same message
    why_not_patched: str | None  # of a PATCH in the same message
    refused_call: str | None  # a call of the program's that failed because of this path
    table_address: int  # of the description of what is away, in the process's memory
    outcomes: dict[str, DirectOutcome]  # by "checkpoint", "restore" and "prepare"


def parse(fields: Mapping[str, str]) -> DirectStatus:
    def words(key: str) -> str | None:
        return fields.get(f"direct.{key}") or None

    def number(key: str) -> int:
        return int(value) if (value := words(key) or "").isdecimal() else 0

    def outcome(phase: str) -> DirectOutcome:
        counts = ("total", "zero", "unchanged", "packed", "moved", "ns", "transfer_ns")
        return DirectOutcome._make(
            [*(number(f"{phase}.{key}") for key in counts), words(f"{phase}.why_not")]
        )

    away = (item.partition(":") for item in (words("away") or "").split(",") if item)
    phases = ("checkpoint", "restore", "prepare")
    return DirectStatus(
        enabled=bool(number("enabled")),
        why_not=words("why_not"),
        tracked_bytes=number("tracked"),
        away={uuid_text(bytes.fromhex(uuid)): int(amount) for uuid, _, amount in away},
        parked=bool(number("parked")),
        host_bytes=number("host"),
        why_not_parked=words("why_not_parked"),
        why_not_copied=words("why_not_copied"),
        why_not_patched=words("why_not_patched"),
        refused_call=words("refused_call"),
        table_address=number("table"),
        outcomes={phase: outcome(phase) for phase in phases if words(f"{phase}.total")},
    )
