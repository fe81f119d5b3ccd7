"""The operations that are made of several steps. Each can be run again from any state."""

from __future__ import annotations

from collections.abc import Mapping

from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import NoProcess
from ckptscope.checkpoint.shim import parts
from ckptscope.checkpoint.transition import steps
from ckptscope.checkpoint.transition.member import Member
from ckptscope.checkpoint.transition.stepper import AWAY, Stepper


def suspend(
    run: Stepper,
    force: bool = False,
    keep_context: bool = False,
    store: str | None = None,
    free: int | None = None,
) -> None:
    """Lock every process, and then take every one off the GPU, or `free` bytes among them."""
    movable: dict[int, int] = {}

    def measure(member: Member) -> None:
        movable[member.pid] = steps.check_can_park(member.client, in_part=free is not None)

    if keep_context:
        run.run("query", run.among(State.RUNNING, State.LOCKED, State.PARKED), measure)
    elif len(running := run.among(State.RUNNING)) > 1:
        from ckptscope.checkpoint.admission import imports

        # Ranks that wait for each other may never lock, and this is the better reason to give.
        imports.check(member.pid for member in running)
    if store:
        run.choose_store(run.members, store)
    run.lock(run.among(State.RUNNING))
    run.check_cancelled()
    # From here on a guardian finishes it: the memory that is given up may be taken at once.
    run.log.add_facts(finish=("suspend", bool(force), bool(keep_context), store, free))
    if keep_context:
        shares = None if free is None else parts.shares(movable, free)
        run.park(run.among(State.LOCKED, State.PARKED), shares)
    else:
        run.checkpoint(run.among(State.LOCKED, State.PARKED), force)
    if store:
        run.check_cancelled()
        run.store(run.among(*AWAY))


def resume(
    run: Stepper,
    pairs: Mapping[bytes, bytes],
    force: bool = False,
    wait_s: float = 0,
    overlap: bool = False,
) -> None:
    """Restore every process, and then let every one run.

    Once the restore has begun it is not cancelled: finishing is the quickest way to a sound state.
    """
    run.check_cancelled()
    run.log.add_facts(finish=("resume", dict(pairs), bool(force)))
    if overlap and not pairs and not force:
        run.refill_as_room_comes(run.among(*AWAY), wait_s)
    else:
        run.restore(run.among(*AWAY), pairs, force, wait_s)
    run.let_run(run.among(State.LOCKED))


def report_lost_fellows(run: Stepper) -> None:
    """Add the processes that were suspended with this tree and have died since, as losses."""
    from ckptscope.checkpoint.admission import needs

    for suspended in run.among(*AWAY):
        for client in needs.fellows(suspended.client):
            if client.has_exited() and all(member.pid != client.pid for member in run.members):
                run.members.append(member := Member(client))
                member.state = State.EXITED
                run.blame(member, NoProcess(f"Process {client.pid} exited while it was suspended."))
