"""What the shim in a process has done, and is set to do."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import NoProcess
from ckptscope.checkpoint.shim import channel
from ckptscope.checkpoint.shim.attach import check_pipe_is_used
from ckptscope.checkpoint.shim.glance import glance
from ckptscope.checkpoint.shim.status import DirectOutcome, ShimStatus, Shortfall, StagingOutcome

_MOST_AT_ONCE = 16


@dataclass(frozen=True)
class Direct:
    """What the direct path holds in one process, and what it did last.

    Attributes:
        enabled: Whether it is switched on.
        why_not: Why it cannot work in this process, or None if it can.
        tracked_bytes: The GPU memory that it is able to move.
        away_bytes: How much of that is off the GPU now.
        host_bytes: The host memory that its copy takes now.
        parked: Whether memory is away while the process keeps its CUDA context.
        refused_call: A call of the program's that failed because of this path, or None.
        phases: Bytes skipped, packed and moved in the last "checkpoint", "restore" and "prepare".
    """

    enabled: bool
    why_not: str | None
    tracked_bytes: int
    away_bytes: int
    host_bytes: int
    parked: bool
    refused_call: str | None
    phases: dict[str, DirectOutcome]


@dataclass(frozen=True)
class Guard:
    """What the guard inside a process knows. It turns back a restore that cannot fit.

    Attributes:
        on: Whether it is switched on.
        ruined: Whether the driver ran out of memory in a restore, and will not try again.
        needs: While checkpointed, the bytes that the process held on each GPU, by UUID.
        estimated: Whether those rest on the image's size, and not on the driver's figures.
        verdict: On the last restore: "admitted", "refused", "forced", "unchecked" or None.
        shortfall: The GPU on which that restore did not fit, if it was refused.
        why_not: Why it had to stand aside, or None.
        refusals: How many restores it has turned back.
    """

    on: bool
    ruined: bool
    needs: dict[str, int]
    estimated: bool
    verdict: str | None
    shortfall: Shortfall | None
    why_not: str | None
    refusals: int


@dataclass(frozen=True)
class Stored:
    """The store that takes a process's images.

    Attributes:
        folder: The store, as the process names it.
        holds_image: Whether the process's image, or some of it, is there now.
        written_bytes: How much its last image added to the store.
        found_bytes: How much of that image the store had already.
        why_not: Why the store failed in the last step, or None.
    """

    folder: str
    holds_image: bool
    written_bytes: int
    found_bytes: int
    why_not: str | None


@dataclass(frozen=True)
class Sharing:
    """The GPU memory that a process shares with others.

    Attributes:
        exported_bytes: Its own memory that it has offered to other processes.
        imported_bytes: The memory of other processes that it can give up and import again.
        lost_bytes: Imports whose owner ended while it was suspended.
        peers: The processes on the other side of either, by their pids as it sees them.
        obstacle: Why it could not be checkpointed, or None.
        why_not: Why its last step failed, or why a park left its exports on the GPU, or None.
        duration_ns: What sharing added to its last cycle or park.
    """

    exported_bytes: int
    imported_bytes: int
    lost_bytes: int
    peers: list[int]
    obstacle: str | None
    why_not: str | None
    duration_ns: int


@dataclass(frozen=True)
class Status:
    """Whether a process's checkpoints are accelerated, and if not, why.

    Attributes:
        pid: The process.
        state: Its state, as `Process.state` gives it.
        shim: Whether it has a working shim.
        enabled: Whether the accelerator is switched on.
        last_phase: "checkpoint" or "restore", or None if there has been neither.
        accelerated_bytes: The GPU memory that the accelerator dealt with in that phase.
        why_not: Why that phase was not accelerated, or None if it was.
        kept_bytes: The size of an idle staging buffer.
        huge_pages_disabled: Whether the process is denied huge pages. None without a shim.
        phases: What the staging path did in the last "checkpoint" and "restore".
        busy: Whether the driver was in a phase, so that the shim could not be asked.
        recording: The folder that its driver calls are being recorded into, or None.
        store: What a store has of it, or None if its images stay in memory.
        direct: The direct path's part, or None if the process was started without it.
        guard: The part of the guard against restores that cannot fit. None without a shim.
        sharing: What it shares with other processes, or None if its shim has seen nothing.
    """

    pid: int
    state: State
    shim: bool = False
    enabled: bool = False
    last_phase: str | None = None
    accelerated_bytes: int = 0
    why_not: str | None = None
    kept_bytes: int = 0
    huge_pages_disabled: bool | None = None
    phases: dict[str, StagingOutcome] = field(default_factory=dict)
    busy: bool = False
    recording: str | None = None
    store: Stored | None = None
    direct: Direct | None = None
    guard: Guard | None = None
    sharing: Sharing | None = None

    def as_json(self) -> dict[str, Any]:
        """Return the same as plain dictionaries, as `ckptscope status --json` prints it."""
        plain: dict[str, Any] = _plain(self)
        return plain


def _plain(value: Any) -> Any:
    if hasattr(value, "__dataclass_fields__"):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    return {k: _plain(v) for k, v in value.items()} if isinstance(value, Mapping) else value


def direct_outcomes(shim: ShimStatus) -> dict[str, DirectOutcome]:
    """Return what the direct path did last. If it then stood aside, its restore is out of date."""
    outcomes = dict(shim.direct.outcomes)
    if (out := outcomes.get("checkpoint")) and out.why_not:
        outcomes.pop("restore", None)
    return outcomes


def _direct(shim: ShimStatus) -> Direct | None:
    found = shim.direct
    if not (found.enabled or found.tracked_bytes or found.outcomes):
        return None
    return Direct(
        enabled=found.enabled,
        why_not=found.why_not,
        tracked_bytes=found.tracked_bytes,
        away_bytes=sum(found.away.values()),
        host_bytes=found.host_bytes,
        parked=found.parked,
        refused_call=found.refused_call,
        phases=direct_outcomes(shim),
    )


def _guard(shim: ShimStatus) -> Guard:
    found = shim.guard
    return Guard(
        on=found.on,
        ruined=found.ruined,
        needs={uuid: use.held_bytes for uuid, use in found.needs.items()},
        estimated=found.estimated,
        verdict=found.verdict,
        shortfall=found.shortfall,
        why_not=found.why_not,
        refusals=found.refusals,
    )


def _store(shim: ShimStatus) -> Stored | None:
    found = shim.store
    if not found.folder:
        return None
    amounts = found.written_bytes, found.found_bytes
    return Stored(found.folder, bool(found.image), *amounts, found.why_not)


def _sharing(shim: ShimStatus) -> Sharing | None:
    found = shim.sharing
    if not (found.pid or found.obstacle or found.why_not):
        return None
    return Sharing(
        exported_bytes=found.exported_bytes,
        imported_bytes=found.imported_bytes,
        lost_bytes=found.lost_bytes,
        peers=sorted({*found.owners, *found.importers}),
        obstacle=found.obstacle,
        why_not=found.why_not,
        duration_ns=found.leave_ns + found.return_ns,
    )


def _of_shim(pid: int, state: State, shim: ShimStatus) -> Status:
    last, phases, direct = shim.last_phase, shim.outcomes, direct_outcomes(shim)
    refill_failed = "restore" in direct and direct["restore"].why_not
    was_parked = shim.direct.parked and not refill_failed
    # Parking moves memory with no phase of the driver's, so the staging path's are of older cycles.
    if was_parked or shim.direct.left_by_parking:
        last, phases = "checkpoint" if was_parked else "restore", {}
    staged, moved = phases.get(last or ""), direct.get(last or "")
    direct_bytes = moved.total_bytes if moved and not moved.why_not else 0
    if shim.invalid_setting:
        why_not: str | None = f"{shim.invalid_setting} has an invalid value"
    elif direct_bytes:
        why_not = None
    else:
        outcome = staged or moved
        why_not = outcome.why_not if outcome else "there has been no checkpoint yet"
    return Status(
        pid=pid,
        state=state,
        shim=True,
        enabled=shim.fast,
        last_phase=last,
        accelerated_bytes=direct_bytes + (staged.accelerated_bytes if staged else 0),
        why_not=why_not,
        kept_bytes=shim.kept_bytes,
        huge_pages_disabled=shim.huge_pages_disabled,
        phases=phases,
        recording=(shim.record_folder or None) if not shim.record_errno else None,
        store=_store(shim),
        direct=_direct(shim),
        guard=_guard(shim),
        sharing=_sharing(shim),
    )


def _why_no_shim(pid: int) -> str:
    if channel.is_loaded(pid):
        return "the shim is loaded but has not hooked libcuda; it must come first in LD_PRELOAD"
    return "the shim is not loaded; use `ckptscope run` or `ckptscope boost`"


def read(pid: int) -> Status:
    """Return the process's status within a second, even during a phase. Nothing is changed."""
    client = Client(pid)
    pid = client.pid
    check_pipe_is_used(pid)
    state, shim = glance(client)
    if shim:
        return _of_shim(pid, state, shim)
    if state.is_passing:
        why_not = "the shim cannot be asked until the driver has finished its step"
        return Status(pid, state, shim=channel.is_loaded(pid), why_not=why_not, busy=True)
    return Status(pid, state, why_not=_why_no_shim(pid))


def read_tree(pid: int) -> list[Status]:
    """Return the status of every CUDA process at or below `pid`, asking all of them at once."""

    def if_alive(member: int) -> Status | None:
        with suppress(NoProcess):
            return read(member)
        return None

    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        found = [*filter(None, pool.map(if_alive, service.members([pid], tree=True)))]
    return found or [read(pid)]  # which says why there is none
