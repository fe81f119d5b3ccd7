"""Tell what a failed step means, and put the failures of a job into one error."""

from collections.abc import Sequence
from contextlib import suppress

from ckptscope.checkpoint.admission import imports
from ckptscope.checkpoint.driver import results
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import (
    DriverDamaged,
    DriverError,
    DriverNoRoom,
    DriverShared,
    NoRoom,
    OwnerAway,
    Ruined,
)
from ckptscope.checkpoint.shim import channel, store
from ckptscope.checkpoint.shim.codes import Code
from ckptscope.checkpoint.shim.status import GUARD_REFUSED, ShimStatus
from ckptscope.checkpoint.transition.member import Member
from ckptscope.errors import Error
from ckptscope.text import size

_KINDS: dict[Code, type[DriverError]] = {Code.NO_ROOM: DriverNoRoom, Code.DAMAGED: DriverDamaged}


def _no_room(pid: int, problem: str) -> NoRoom:
    return NoRoom(
        f"Cannot restore {pid}: {problem}. Its data is safe. Free some memory, or wait for it.",
        options=["wait"],
        pids=[pid],
    )


def _turned_back(pid: int, shim: ShimStatus | None) -> NoRoom:
    if not (shim and (short := shim.guard.shortfall)):
        return _no_room(pid, "the guard in its shim found too little free GPU memory")
    needed, free = size(short.needed_bytes), size(short.free_bytes)
    return _no_room(pid, f"it needs {needed} on {short.uuid} and {free} is free")


def _shims_part(shim: ShimStatus, action: Action, state: State) -> tuple[Code, str] | None:
    """Return the shim's own reason for a failed step, if it was the one that failed it."""
    if shim.store.why_not:
        return shim.store.code, store.describe_failure(shim.store)
    is_refill = action is not Action.CHECKPOINT and state == State.PARKED
    if is_refill or (action is Action.CHECKPOINT and state == State.LOCKED):
        phase = "restore" if is_refill else "checkpoint"
        if (code := shim.direct.codes.get(phase)) and (is_refill or code == Code.NO_ROOM):
            why = shim.direct.outcomes[phase].why_not
            return code, f"On the direct path: {why}. It can be tried again."
    return None


def _of_sharing(pid: int, shim: ShimStatus, action: Action, error: DriverError) -> DriverError:
    message = f"Cannot {action.name.lower()} {pid}, which is {error.state}: {shim.sharing.why_not}."
    if action is Action.CHECKPOINT:
        found: DriverError = DriverShared(f"{message} {imports.REMEDY}.", error.result, error.state)
    elif shim.sharing.awaited:
        found = OwnerAway(f"{message} Resume both together.", error.result, error.state)
    else:
        found = DriverError(f"{message} It can be tried again.", error.result, error.state)
    found.pids = (pid,)
    return found


def interpret(client: Client, action: Action, error: DriverError) -> Error:
    """Return the error to raise for a result, which may be the shim's and not the driver's."""
    shim = None
    with suppress(Error, OSError):
        shim = channel.ask_by(client)
    error.state = state = channel.refined(State(error.state), shim)
    if shim and shim.sharing.why_not and action in (Action.CHECKPOINT, Action.UNLOCK):
        return _of_sharing(client.pid, shim, action, error)
    if action is Action.RESTORE and error.result == GUARD_REFUSED:
        return _turned_back(client.pid, shim)
    if error.result == results.OUT_OF_MEMORY and action in (Action.RESTORE, Action.UNLOCK):
        if shim and state == State.PARKED:
            away = size(sum(shim.direct.away.values()))
            return _no_room(client.pid, f"the GPU has no room for the {away} that is away")
        # A shim knows whether the driver itself gave this result.
        if state == State.CHECKPOINTED and not shim:
            state = State.FAILED
    if state == State.FAILED:
        client.mark_ruined()
    error = results.explain(client.pid, action, error.result, state)
    if shim and error.result != results.WRONG_STATE and (part := _shims_part(shim, action, state)):
        code, why = part
        message = f"Cannot {action.name.lower()} {client.pid}, which is {state}. {why}"
        kind = Ruined if state == State.FAILED else _KINDS.get(code, DriverError)
        error = kind(message, error.result, state)
        error.pids = (client.pid,)
    return error


def _outcome(members: Sequence[Member]) -> str:
    moved = [m for m in members if m.state not in (m.was, State.EXITED) or m.pending]
    if not moved:
        return "every living process is as it was before"
    listed = ", ".join(
        f"{m.pid} will be put back as soon as it answers" if m.pending else f"{m.pid} is {m.state}"
        for m in moved
    )
    if all(m.pending or m.state in (State.RUNNING, State.FAILED) for m in moved):
        return listed
    return f"{listed}. Run it again, or resume it, when the cause is gone"


def summarise(
    first: Error, others: Sequence[BaseException], verb: str, members: Sequence[Member]
) -> None:
    """Put the other failures, and where they left the job, into the message of the first."""
    causes = dict.fromkeys(map(str, (first, *others)))
    first.args = ("\n".join((*causes, f"The {verb} failed: {_outcome(members)}.")),)
    stranded = [m.pid for m in members if m.was == State.RUNNING and m.is_ours and not m.pending]
    if stranded:
        first.command, first.pids = "resume", tuple(stranded)
