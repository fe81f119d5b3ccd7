"""The stages of a suspend and of a resume. Each operation can be run again from any state.

A job, a save, a guardian and a job on several machines all take these. The last one takes each
stage on every machine before it begins the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ckptscope.checkpoint.driver.state import ON_GPU, State
from ckptscope.checkpoint.transition import ranks, steps
from ckptscope.checkpoint.transition.member import Member
from ckptscope.checkpoint.transition.requests import Resume, Suspend
from ckptscope.checkpoint.transition.stepper import AWAY, Stepper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Stage = Callable[[Stepper, Any], None]


def _check_sharing(run: Stepper) -> None:
    """Ranks that wait for each other may never lock, and this is the better reason to give."""
    from ckptscope.checkpoint.admission import imports

    several = len(members := run.among(State.RUNNING, State.LOCKED, *AWAY)) > 1
    shims = ranks.statuses(members, run.is_cancelled, thorough=several)
    imports.check_is_whole(shims)
    if several:
        imports.check({member.pid: shims[member.pid] for member in run.among(*ON_GPU)})


def lock_all(run: Stepper, request: Suspend) -> None:
    """Check that every process can go where it is asked to, and lock them."""

    def measure(member: Member) -> None:
        member.movable_bytes = steps.check_can_park(member.client, request.free is not None)

    if request.keep_context:
        run.run("query", run.among(*ON_GPU), measure)
    elif run.among(*ON_GPU):
        _check_sharing(run)
    if request.store:
        run.choose_store(run.members, request.store)
    run.lock(run.among(State.RUNNING))
    run.check_cancelled()


def take_off(run: Stepper, request: Suspend) -> None:
    """Take every process off the GPU, and the images of those with a store there."""
    run.commit_to(request)  # the memory that is given up may be taken at once
    locked = run.among(State.LOCKED, State.PARKED)
    if not request.keep_context:
        run.checkpoint(locked, request.force)
    elif request.free is None:
        run.park(locked)
    else:
        from ckptscope.checkpoint.shim import parts

        run.park(locked, parts.shares({m.pid: m.movable_bytes for m in locked}, request.free))
    if stored := [member for member in run.among(*AWAY) if member.has_store]:
        run.check_cancelled()
        run.store(stored)
    run.check_cancelled()


def restore_all(run: Stepper, request: Resume) -> None:
    """Once this has begun it is not cancelled: finishing is the quickest way to a sound state."""
    run.check_cancelled()
    run.commit_to(Resume(request.pairs, request.force))  # a guardian does not wait for room
    if request.overlap and not request.pairs and not request.force:
        run.refill_as_room_comes(run.among(*AWAY), request.wait_s)
    else:
        run.restore(run.among(*AWAY), request.pairs, request.force, request.wait_s)


def unlock_all(run: Stepper, request: Resume) -> None:
    run.let_run(run.among(State.LOCKED))


def stages(request: Suspend | Resume) -> Sequence[Stage]:
    return (lock_all, take_off) if isinstance(request, Suspend) else (restore_all, unlock_all)


def carry_out(run: Stepper, request: Suspend | Resume) -> None:
    for stage in stages(request):
        stage(run, request)
