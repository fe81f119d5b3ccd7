"""Taking a living server from tier to tier, and finding out which one it is in."""

import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from ckptscope.checkpoint.coordination.hold import PATIENCE_S, holding
from ckptscope.checkpoint.driver import results, service
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import NoProcess, NotCuda, Refused, Ruined, WrongState
from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.checkpoint.job import Job
from ckptscope.checkpoint.shim import channel, orders
from ckptscope.checkpoint.shim.status import ShimStatus
from ckptscope.errors import Error
from ckptscope.serving.machine import gpus, pieces, storage
from ckptscope.serving.machine.server import Server
from ckptscope.serving.scheduling.state import Outcome, Pieces, Tier

PASSING = ("no_room", "busy", "timeout")  # codes of failures that are worth another try
DISK_S = 600.0  # the least that a move to or from the store is allowed

_POLL_S = 0.05
_ROOM_S = 10.0  # that a refill waits for the parks beside it, which may have much to write
_SOUND = {State.RUNNING, State.LOCKED, State.PARKED, State.CHECKPOINTED}


def job(server: Server) -> Job:
    """Return its CUDA processes, as they are now."""
    family = dict.fromkeys(
        pid for root in server.roots for pid in (root, *procfs.descendants(root))
    )
    server.cuda_pids = [*filter(service.find_service_thread, family)]
    if not server.cuda_pids:
        raise NotCuda(f"The server of {server.model.name} has no CUDA process.")
    return Job(server.cuda_pids)


def _tier(states: Collection[State]) -> Tier | None:
    """Parking passes over the members that have no context, and leaves them locked or running."""
    if {*states} == {State.RUNNING}:
        return Tier.RUNNING
    if State.PARKED in states and {*states} <= _SOUND:
        return Tier.PARKED
    return Tier.HOST if {*states} == {State.CHECKPOINTED} else None


def _shims(members: Job) -> list[ShimStatus]:
    return [shim for pid in members.pids if (shim := channel.ask(pid))]


def _size(server: Server, members: Job) -> int | None:
    """What it holds on its fullest GPU. Where NVML has other pids than ours, its shims say."""
    if listed := gpus.used_by([server], nvml.gpus()):
        return listed[server]
    held: Counter[str] = Counter()
    for pid in members.pids:
        if shim := channel.ask(pid, orders.SURVEY_GPUS):
            held.update({uuid: use.held_bytes for uuid, use in shim.guard.survey.items()})
    return max(held.values(), default=0) or None


def measure(server: Server, members: Job, reached: Tier | None = None) -> Outcome:
    """Return its tier, unless a move has just `reached` one, and what it takes there."""
    deadline, tier = time.monotonic() + PATIENCE_S, reached
    while tier is None:
        states = {*members.states().values()}
        if any(state.is_passing for state in states) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        elif (tier := _tier(states)) is None:
            raise WrongState(f"It is {' and '.join(sorted(states))}.")
    shims = _shims(members)
    stores = (shim.store for shim in shims)
    pins = [found.image for found in stores if found and found.image]
    if tier == Tier.HOST and pins:
        storage.expect_pins(server, members.pids)
        return Outcome(Tier.STORE)
    held = _size(server, members) if tier >= Tier.PARKED else None
    host = sum(s.direct.host_bytes + (s.staging_bytes or s.kept_bytes) for s in shims)
    if reached:
        server.moved = pieces.moved(shims, "restore" if tier == Tier.RUNNING else "checkpoint")
    left = pieces.on_gpu(server, shims) if held else None
    context = held - left.movable if held and left else None
    if tier == Tier.RUNNING:
        return Outcome(tier, size=held, context=context, host=host, pieces=left)
    server.away = sum(sum(shim.direct.away.values()) for shim in shims)
    return Outcome(tier, context=context if left else held, host=host, pieces=left)


def resume(server: Server, overlaps: bool = False) -> Outcome:
    members = job(server)
    if lost := server.suspended - {*members.pids}:
        raise NoProcess(f"Its process {min(lost)} ended while it was suspended.")
    server.add_steps(members.resume(wait=_ROOM_S * overlaps, overlap=overlaps).steps)
    with server.timing("measure"):
        return measure(server, members, Tier.RUNNING)


def _park(
    server: Server, members: Job, held: int | None, holds: int | None, is_awaited: bool
) -> Outcome:
    """Park it until, of the `held` bytes on each GPU, it `holds` no more than that."""
    free, away = None, server.away if server.tier == Tier.PARKED else 0
    if held and holds is not None:
        free = max(1, away + (held - holds) * pieces.gpu_count(server))
    moved = Counter[str]()
    for amount in pieces.stages(server, away, free) if free and is_awaited else ():
        server.add_steps(members.suspend(keep_context=True, free=amount).steps)
        moved.update(pieces.moved(_shims(members), "checkpoint"))
    done = members.suspend(keep_context=True, free=free)
    server.add_steps(done.steps)
    is_parked = any(member.state == State.PARKED for member in done.members)
    with server.timing("measure"):
        outcome = measure(server, members, Tier.PARKED if is_parked else None)
    server.moved = {kind: moved[kind] + count for kind, count in server.moved.items()}
    server.last_freed, server.has_written = free, bool(server.moved.get("moved"))
    if outcome.pieces and (free is None or server.away < free):  # what is left will not go
        context = (outcome.context or 0) + outcome.pieces.movable
        return outcome._replace(context=context, pieces=Pieces(0))
    return outcome


def suspend(
    server: Server, target: Tier, holds: int | None = None, is_awaited: bool = False
) -> Outcome:
    """Take it down to `target`, or to host RAM if it cannot park. It may raise `NotCuda`."""
    members, size = job(server), None
    if server.tier == Tier.RUNNING:
        size, server.suspended = _size(server, members), {*members.pids}
        pieces.drop_cache(server, members)
    if target == Tier.PARKED and server.parks:
        try:
            held = size if server.tier == Tier.RUNNING else _size(server, members)
            return _park(server, members, held, holds, is_awaited)._replace(size=size)
        except Error as error:
            if error.code in PASSING or server.death() or server.is_frozen():
                raise
            server.parks = False
            server.site.notice(f"{server.model.name} goes to host RAM without parking. {error}")
    folder = server.site.config.store if target == Tier.STORE else None
    if folder:
        storage.expect_pins(server, members.pids)
    try:
        server.add_steps(members.suspend(store=folder).steps)
    except Error as error:
        if not folder or error.code != "no_room":
            raise
        storage.collect(folder)
        server.add_steps(members.suspend(store=folder).steps)
    return measure(server, members, Tier.HOST)._replace(size=size)


def keep_copy(server: Server, keep: bool) -> Outcome:
    """Have a running server make the host's copy of its memory, or drop it."""
    with suppress(NotCuda):
        members = job(server)
        with holding(members.pids):
            if keep and server.last_freed:
                with suppress(Refused):  # a copy only saves time
                    members.copy_ahead(server.last_freed)
            else:
                for pid in members.pids:
                    with suppress(channel.OrderFailed):
                        channel.ask(pid, orders.COPY_AHEAD if keep else orders.RELEASE)
            return measure(server, members)
    return Outcome(Tier.RUNNING, host=0)


def settle(server: Server, patience_s: float = PATIENCE_S, is_needed: bool = False) -> Outcome:
    """Wait for whoever else drives it, and return its tier. One that was left between two tiers is
    taken on to the lower, or back to running if requests need it."""
    members = job(server)
    with holding(members.pids, patience_s):
        states = {*members.states().values()}
        if _tier(states) is None and not any(state.is_passing for state in states):
            if is_needed and states <= {State.RUNNING, State.LOCKED}:
                members.resume()
                return measure(server, members, Tier.RUNNING)
            members.suspend()
            return measure(server, members, Tier.HOST)
        return measure(server, members)


def look(server: Server, is_needed: bool) -> Outcome | None:
    """Return where it is, if somebody else has moved it. An idle one that is only locked stays so.

    An `Error` with the code `ruined` says that the driver has given up on it.
    """
    if not server.driving.acquire(blocking=False):
        return None
    try:
        is_known = server.cuda_pids and all(map(procfs.stat, server.cuda_pids))
        states = {*(Job(server.cuda_pids) if is_known else job(server)).states().values()}
        if State.FAILED in states:
            message = f"The driver has given up on {server.model.name}."
            raise Ruined(message, results.OPERATING_SYSTEM, State.FAILED)
        is_away = not states.isdisjoint((State.PARKED, State.CHECKPOINTED))
        if _tier(states) == max(server.tier, Tier.HOST) or any(s.is_passing for s in states):
            return None
        if server.tier == Tier.RUNNING and not is_away and not is_needed:
            return None
        outcome = settle(server, 0, is_needed)
        server.tier, server.suspended = outcome.tier, {*server.cuda_pids}
        return outcome
    finally:
        server.driving.release()
