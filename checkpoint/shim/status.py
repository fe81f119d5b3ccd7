"""What a shim says in every reply. A field that it leaves out reads as zero, or as None."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Mapping

from ckptscope.checkpoint.driver.devicemap import uuid_text
from ckptscope.checkpoint.host.cheap_typing import NamedTuple
from ckptscope.checkpoint.shim.codes import Code
from ckptscope.checkpoint.shim.orders import Order
from ckptscope.text import printable

# The result of a restore that the guard turned back: CUDA_ERROR_NOT_READY.
GUARD_REFUSED = 600
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StagingOutcome(NamedTuple):
    """What the staging path made of one checkpoint or restore."""

    result: int
    copied_bytes: int
    accelerated_bytes: int
    threads: int
    reused_buffer: bool
    copy_routine: str
    why_not: str | None
    spilled_bytes: int
    why_not_spilled: str | None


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
    dropped_bytes: int = 0  # that the program had said were dead


class DirectStatus(NamedTuple):
    enabled: bool
    why_not: str | None  # why it cannot work in this process
    tracked_bytes: int  # GPU memory that it can move, whether it is there now or away
    away: dict[str, int]  # bytes that must be mapped again, by the UUID of their GPU
    parked: bool  # memory is away, and the driver has the process as locked
    left_by_parking: bool  # the last time, so the staging path's outcomes are of older cycles
    dead_bytes: int  # on the GPU: dropped by the park that it is in, or else when last marked
    takes_drops: bool  # the program answers requests to empty its cache
    host_bytes: int  # of host memory that its copy takes now
    refused_call: str | None  # a call of the program's that failed because of this path
    table_address: int  # of the description of what is away, in the process's memory
    outcomes: dict[str, DirectOutcome]  # by "checkpoint", "restore" and "prepare"
    codes: dict[str, Code]  # the kind of each outcome's `why_not`


class GpuUse(NamedTuple):
    """The bytes that a process held on one GPU, and the bytes that were free beside them."""

    held_bytes: int
    free_bytes: int


class Shortfall(NamedTuple):
    """The GPU on which a restore did not fit."""

    uuid: str
    needed_bytes: int
    free_bytes: int


class GuardStatus(NamedTuple):
    """The state of the guard, which turns back a restore that cannot fit. GPUs go by UUID."""

    on: bool
    ruined: bool  # the driver ran out of memory in a restore, and will not try again
    empty: bool  # it was checkpointed without a context, so it has no image and needs no room
    needs: dict[str, GpuUse]  # as of its checkpoint, with the direct path's; empty once restored
    estimated: bool  # the needs rest on the image's size
    verdict: str | None  # on the last restore: "admitted", "refused", "forced" or "unchecked"
    shortfall: Shortfall | None  # if the verdict is "refused"
    why_not: str | None  # why it could not learn the needs, check the restore or make a survey
    refusals: int
    duration_ns: int  # what the guard added to the last checkpoint or restore
    survey: dict[str, GpuUse]  # every GPU that the process can open, if this message ordered it


class StoreStatus(NamedTuple):
    folder: str  # that holds the image, or else is to get the next; empty if there is neither
    image: str  # the name of its manifest, while some of it is there
    on_disk: bool  # the folder is not itself in memory
    staging_bytes: int  # of the staging buffer that are there, and read as zeros meanwhile
    written_bytes: int  # that the last image added to the store
    found_bytes: int  # of the last image that the store had already
    why_not: str | None  # why the last step or order failed
    code: Code  # the kind of that failure


class SharingStatus(NamedTuple):
    """The GPU memory that it shares. Pids are those of the process's own namespace."""

    pid: int  # its own, or 0 until the program has exported or imported on the direct path
    exported_bytes: int
    imported_bytes: int
    lost_bytes: int  # of imports whose owner ended while it was suspended
    owners: list[int]  # of what it has imported
    importers: list[int]  # of what it has exported
    obstacle: str | None  # to any checkpoint
    why_not: str | None  # why the last step failed, or why a park left its exports on the GPU
    awaited: int  # the owner that was not back at its last unlock, or 0
    leave_ns: int  # what sharing added to the last checkpoint or park
    return_ns: int  # and to the restore and the unlock after it


class ShimStatus(NamedTuple):
    features: frozenset[str]  # the names of its orders and settings, and words such as "gate"
    fast: bool
    keep: bool
    skip_zeros: bool
    ram_limit: int  # 0: none
    spill_folder: str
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
    outcomes: dict[str, StagingOutcome]
    direct: DirectStatus
    guard: GuardStatus
    store: StoreStatus
    sharing: SharingStatus


class _Fields:
    """The fields whose keys begin with one prefix."""

    def __init__(self, fields: Mapping[str, str], prefix: str = "") -> None:
        self._fields, self._prefix = fields, prefix

    def under(self, name: str) -> _Fields:
        return _Fields(self._fields, f"{self._prefix}{name}.")

    def text(self, key: str) -> str:
        return self._fields.get(self._prefix + key, "")

    def number(self, key: str) -> int:
        return int(value) if (value := self.text(key)).isdecimal() else 0

    def flag(self, key: str) -> bool:
        return bool(self.number(key))

    def numbers(self, key: str) -> list[int]:
        return sorted({int(each) for each in self.text(key).split(",")[:-1]})

    def by_gpu(self, key: str) -> dict[str, list[int]]:
        """Read rows of `UUID:NUMBER:…,`. One that lacks its comma was cut short."""
        rows = (row.split(":") for row in self.text(key).split(",")[:-1])
        return {uuid_text(bytes.fromhex(uuid)): [*map(int, rest)] for uuid, *rest in rows}


def _staging_outcome(said: _Fields) -> StagingOutcome:
    return StagingOutcome(
        result=said.number("result"),
        copied_bytes=said.number("copied"),
        accelerated_bytes=said.number("accelerated"),
        threads=said.number("threads"),
        reused_buffer=said.flag("reused"),
        copy_routine=said.text("copy"),
        why_not=said.text("why_not") or None,
        spilled_bytes=said.number("spilled"),
        why_not_spilled=said.text("why_not_spill") or None,
    )


def _direct_outcome(said: _Fields) -> DirectOutcome:
    counts = ("total", "zero", "unchanged", "packed", "moved", "ns", "transfer_ns")
    rest = said.text("why_not") or None, said.number("dropped")
    return DirectOutcome._make([*map(said.number, counts), *rest])


def _direct(said: _Fields) -> DirectStatus:
    phases = [p for p in ("checkpoint", "restore", "prepare") if said.text(f"{p}.total")]
    return DirectStatus(
        enabled=said.flag("enabled"),
        why_not=said.text("why_not") or None,
        tracked_bytes=said.number("tracked"),
        away={uuid: amount for uuid, (amount,) in said.by_gpu("away").items()},
        parked=said.flag("parked"),
        left_by_parking=said.flag("alone"),
        dead_bytes=said.number("dead"),
        takes_drops=said.flag("drops"),
        host_bytes=said.number("host"),
        refused_call=said.text("refused_call") or None,
        table_address=said.number("table"),
        outcomes={phase: _direct_outcome(said.under(phase)) for phase in phases},
        codes={phase: Code(said.number(f"{phase}.code")) for phase in phases},
    )


def _guard(said: _Fields) -> GuardStatus:
    shortfalls = (Shortfall(uuid, *row) for uuid, row in said.by_gpu("shortfall").items())
    return GuardStatus(
        on=said.flag("on"),
        ruined=said.flag("ruined"),
        empty=said.flag("empty"),
        needs={uuid: GpuUse(*row) for uuid, row in said.by_gpu("needs").items()},
        estimated=said.flag("estimated"),
        verdict=said.text("verdict") or None,
        shortfall=next(shortfalls, None),
        why_not=said.text("why_not") or None,
        refusals=said.number("refusals"),
        duration_ns=said.number("ns"),
        survey={uuid: GpuUse(*row) for uuid, row in said.by_gpu("survey").items()},
    )


def store_code(error_number: int) -> Code:
    """Return the kind of a store's failure."""
    if error_number in DISK_FULL:
        return Code.NO_ROOM
    return Code.DAMAGED if error_number in (errno.EBADMSG, errno.ENOENT) else Code.FAILED


def _store(said: _Fields) -> StoreStatus:
    why_not, error_number = printable(said.text("why_not")), said.number("errno")
    if why_not and error_number not in (0, errno.EBADMSG):
        why_not += f" ({os.strerror(error_number)})"
    return StoreStatus(
        folder=said.text("folder"),
        image=said.text("image"),
        on_disk=said.flag("on_disk"),
        staging_bytes=said.number("staging"),
        written_bytes=said.number("written"),
        found_bytes=said.number("found"),
        why_not=why_not or None,
        code=store_code(error_number) if why_not else Code.OK,
    )


def _sharing(said: _Fields) -> SharingStatus:
    return SharingStatus(
        pid=said.number("pid"),
        exported_bytes=said.number("exported"),
        imported_bytes=said.number("imported"),
        lost_bytes=said.number("lost"),
        owners=said.numbers("owners"),
        importers=said.numbers("importers"),
        obstacle=said.text("obstacle") or None,
        why_not=said.text("why_not") or None,
        awaited=said.number("awaited"),
        leave_ns=said.number("leave_ns"),
        return_ns=said.number("return_ns"),
    )


def parse(fields: Mapping[str, str]) -> ShimStatus:
    said = _Fields(fields)
    phases = [phase for phase in ("checkpoint", "restore") if said.text(f"{phase}.result")]
    return ShimStatus(
        features=frozenset(said.text("features").split()),
        fast=said.flag("fast"),
        keep=said.flag("keep"),
        skip_zeros=said.flag("skip_zeros"),
        ram_limit=said.number("max_ram"),
        spill_folder=said.text("spill"),
        invalid_setting=said.text("invalid"),
        record_folder=said.text("record"),
        record_errno=said.number("record_errno"),
        huge_pages_disabled=said.flag("huge_pages_disabled"),
        staging_address=said.number("staging_address"),
        staging_bytes=said.number("staging_bytes"),
        kept_bytes=said.number("kept_bytes"),
        busy=said.flag("busy"),
        background_ns=said.number("background_ns"),
        last_phase=said.text("last") or None,
        outcomes={phase: _staging_outcome(said.under(phase)) for phase in phases},
        direct=_direct(said.under("direct")),
        guard=_guard(said.under("guard")),
        store=_store(said.under("store")),
        sharing=_sharing(said.under("sharing")),
    )


def failure(fields: Mapping[str, str]) -> tuple[str, Code, str] | None:
    """Return the name of the order that failed, its code and the reason, if one did."""
    said = _Fields(fields)
    code = Code(said.number("code"))
    return (said.text("failed"), code, printable(said.text("why"))) if code else None


def unknown_order(shim: ShimStatus, orders: Iterable[Order]) -> tuple[str, Code, str] | None:
    """Return the failure that the first of the orders which the shim lacks comes to."""
    for order in orders:
        if order.name not in shim.features:
            return order.name, Code.UNKNOWN, "its shim has no such order, and may be an older one"
    return None
