"""What the shim says about its guard, which turns back a restore that cannot fit."""

from __future__ import annotations

from collections.abc import Mapping

from ckptscope.checkpoint.driver.devicemap import uuid_text
from ckptscope.checkpoint.host.cheap_typing import NamedTuple

# The result of a restore that the guard turned back: CUDA_ERROR_NOT_READY.
REFUSED = 600
# Orders for `control.ask_shim`. The first lets the next restore pass, if it comes within 10 s.
FORCE = {"FORCE_RESTORE": "1"}
SURVEY = {"SURVEY_GPUS": "1"}


def reserve_spill(image_bytes: int) -> dict[str, str]:
    """Return the order for a locked process to set aside the disk space for its image.

    The space is held until its checkpoint takes it over, or until it is unlocked.
    """
    return {"RESERVE_SPILL": str(image_bytes)}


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
    """The state of the guard in one process. GPUs are named by their UUIDs."""

    on: bool  # false also for a shim that has no guard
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
    why_not_reserved: str | None  # of a `reserve_spill` in this message


def _rows(text: str) -> list[tuple[str, int, int]]:
    """Read `HEX:NUMBER:NUMBER,` rows. One that is cut short or malformed is left out."""
    rows = []
    for row in text.split(",")[:-1]:
        try:
            uuid, first, second = row.split(":")
            rows.append((uuid_text(bytes.fromhex(uuid)), int(first), int(second)))
        except ValueError:
            continue
    return rows


def parse(values: Mapping[str, str]) -> GuardStatus:
    """Build the guard's status from the shim's raw fields."""

    def text(key: str) -> str:
        return values.get(f"guard.{key}", "")

    def number(key: str) -> int:
        return int(text(key)) if text(key).isdecimal() else 0

    def uses(key: str) -> dict[str, GpuUse]:
        return {uuid: GpuUse(held, free) for uuid, held, free in _rows(text(key))}

    return GuardStatus(
        on=bool(number("on")),
        ruined=bool(number("ruined")),
        empty=bool(number("empty")),
        needs=uses("needs"),
        estimated=bool(number("estimated")),
        verdict=text("verdict") or None,
        shortfall=next((Shortfall(*row) for row in _rows(text("shortfall"))), None),
        why_not=text("why_not") or None,
        refusals=number("refusals"),
        duration_ns=number("ns"),
        survey=uses("survey"),
        why_not_reserved=text("why_not_reserved") or None,
    )
