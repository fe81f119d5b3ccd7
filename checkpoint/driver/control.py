"""Talk to the shim inside a process.

A message rides in the unused tail of a get-state command, and the shim appends its status to the
driver's reply. So it needs the same permission as a checkpoint, and is harmless without a shim.
"""

from __future__ import annotations

from collections.abc import Mapping

from ckptscope.checkpoint.driver import direct_status, guard_status
from ckptscope.checkpoint.driver.direct_status import DirectStatus
from ckptscope.checkpoint.driver.guard_status import GuardStatus
from ckptscope.checkpoint.driver.pipe import Connection, GiveUp
from ckptscope.checkpoint.driver.protocol import COMMAND_SIZE, SHIM_LIBRARY, Op, command
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.host.cheap_typing import NamedTuple
from ckptscope.errors import Error

LIBRARY = SHIM_LIBRARY
MAGIC = b"ckptscope1\0"
OFFSET = 16


class Outcome(NamedTuple):
    """What became of one checkpoint or restore."""

    result: int
    copied_bytes: int
    accelerated_bytes: int
    threads: int
    reused_buffer: bool
    copy_routine: str
    why_not: str | None
    spilled_bytes: int
    why_not_spilled: str | None


class ShimStatus(NamedTuple):
    fast: bool
    keep: bool
    skip_zeros: bool
    ram_limit: int  # 0: none
    spill_folder: str
    why_not_prepared: str | None  # of a PREPARE in the same message
    invalid_setting: str
    record_folder: str
    record_errno: int
    huge_pages_disabled: bool
    staging_address: int
    staging_bytes: int
    kept_bytes: int
    busy: bool  # still unmapping or clearing the last buffer
    background_ns: int  # how long that took
    last_phase: str | None
    outcomes: dict[str, Outcome]
    direct: DirectStatus
    guard: GuardStatus
    fields: dict[str, str]  # all that the shim said, as it said it


def is_loaded(pid: int) -> bool:
    return LIBRARY in procfs.read(f"/proc/{pid}/maps")


def _parse(answer: bytes) -> ShimStatus:
    pairs = (item.partition("=") for item in answer.decode(errors="surrogateescape").split("\0"))
    values = {key: value for key, _, value in pairs}

    def number(key: str) -> int:
        value = values.get(key, "")
        return int(value) if value.isdecimal() else 0

    def outcome(phase: str) -> Outcome:
        return Outcome(
            result=number(f"{phase}.result"),
            copied_bytes=number(f"{phase}.copied"),
            accelerated_bytes=number(f"{phase}.accelerated"),
            threads=number(f"{phase}.threads"),
            reused_buffer=bool(number(f"{phase}.reused")),
            copy_routine=values.get(f"{phase}.copy", ""),
            why_not=values.get(f"{phase}.why_not") or None,
            spilled_bytes=number(f"{phase}.spilled"),
            why_not_spilled=values.get(f"{phase}.why_not_spill") or None,
        )

    return ShimStatus(
        fast=bool(number("fast")),
        keep=bool(number("keep")),
        skip_zeros=bool(number("skip_zeros")),
        ram_limit=number("max_ram"),
        spill_folder=values.get("spill", ""),
        why_not_prepared=values.get("why_not_prepared") or None,
        invalid_setting=values.get("invalid", ""),
        record_folder=values.get("record", ""),
        record_errno=number("record_errno"),
        huge_pages_disabled=bool(number("huge_pages_disabled")),
        staging_address=number("staging_address"),
        staging_bytes=number("staging_bytes"),
        kept_bytes=number("kept_bytes"),
        busy=bool(number("busy")),
        background_ns=number("sweep_ns"),
        last_phase=values.get("last") or None,
        outcomes={p: outcome(p) for p in ("checkpoint", "restore") if f"{p}.result" in values},
        direct=direct_status.parse(values),
        guard=guard_status.parse(values),
        fields=values,
    )


def ask_shim(
    pid: int, settings: Mapping[str, str] | None = None, give_up: GiveUp | None = None
) -> ShimStatus | None:
    """Change the given CKPTSCOPE_ settings and return the status. None: no shim answered.

    `PREPARE` is an order instead: fault in a buffer of that many bytes, or with 0 release it.
    """
    assignments = "".join(f"{name}={value}\0" for name, value in (settings or {}).items())
    message = command(Op.GET_STATE)[:OFFSET] + MAGIC + assignments.encode(errors="surrogateescape")
    if len(message) >= COMMAND_SIZE:
        raise Error("The shim's settings are too long for one message. Use a shorter path.")
    with Connection(pid, give_up) as connection:
        if not is_loaded(pid):
            return None
        _, _, answer = connection.ask(message.ljust(COMMAND_SIZE, b"\0"))
    return _parse(answer[len(MAGIC) :]) if answer.startswith(MAGIC) else None
