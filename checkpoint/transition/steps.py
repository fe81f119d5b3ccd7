"""Each step for one process, with its bookkeeping. The runner checks for room beforehand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.pipe import GiveUp
from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import DriverError, DriverWrongState, Refused
from ckptscope.checkpoint.shim import channel, orders
from ckptscope.errors import Error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    from ckptscope.checkpoint.admission.needs import Circumstances
    from ckptscope.checkpoint.host.nvml import Gpu

    # While "delegated" is pending, whatever happens to the process counts as our doing.
    StepName = Literal[
        "query", "lock", "park", "checkpoint", "store", "restore", "unlock", "delegated"
    ]

STATES: dict[StepName, tuple[State | None, State | None]] = {  # during each step, and after it
    "lock": (State.LOCKING, State.LOCKED),
    "park": (State.CHECKPOINTING, State.PARKED),
    "checkpoint": (State.CHECKPOINTING, State.CHECKPOINTED),
    "store": (State.CHECKPOINTING, None),
    "restore": (State.RESTORING, State.LOCKED),
    "unlock": (None, State.RUNNING),
}


def observe(client: Client, give_up: GiveUp | None = None) -> State:
    """Return the state with all that the shim adds to it. This waits behind a step."""
    state = client.state(give_up)
    if state in (State.LOCKED, State.CHECKPOINTED):
        return channel.refined(state, channel.ask_by(client, give_up=give_up))
    return state


def _act(client: Client, action: Action, pairs: Mapping[bytes, bytes] | None = None) -> None:
    try:
        client.act(action, pairs)
    except DriverError as error:
        from ckptscope.checkpoint.transition import failures

        raise failures.interpret(client, action, error) from None


def lock(client: Client, timeout_ms: int, give_up: GiveUp) -> None:
    try:
        client.lock(timeout_ms, give_up)
    except DriverWrongState as error:
        from ckptscope.checkpoint.transition import failures

        raise failures.interpret(client, Action.LOCK, error) from None  # it may be parked or ruined


def checkpoint(client: Client, gpus: Sequence[Gpu], circumstances: Circumstances) -> None:
    """`gpus` is as they were once the process was locked."""
    from ckptscope.checkpoint.admission import needs

    _act(client, Action.CHECKPOINT)
    with suppress(OSError):  # without the record, the need is estimated
        needs.record(client, gpus, circumstances)


def _needs_the_pipe(client: Client, doing: str) -> Refused:
    return Refused(
        f"Cannot {doing} {client.pid}: that is an order to the shim, which takes them only by the "
        "pipe backend. Nothing was changed. `ckptscope protocol check` verifies a new driver.",
        options=["backend"],
    )


def _understands_pipe(client: Client) -> bool:
    """An order is harmless on any pipe that we understand, so the backend need not be that."""
    from ckptscope.checkpoint.driver import backends

    return "pipe" in (client.backend, backends.choose(client.pid))


def check_can_store(client: Client) -> None:
    if not _understands_pipe(client):
        raise _needs_the_pipe(client, "store the image of")


def check_can_park(client: Client, in_part: bool = False) -> int:
    """Return the bytes that it can move."""
    if client.backend != "pipe":
        raise _needs_the_pipe(client, "keep the context of")
    direct = shim.direct if (shim := channel.ask_by(client)) else None
    why = (direct and direct.why_not) or "it was not started on the direct path"
    if shim and direct and direct.enabled and not direct.why_not:
        if not in_part or orders.park_part(0).name in shim.features:
            return direct.tracked_bytes
        why = "its shim is too old to free only a part"
    raise Refused(
        f"Cannot keep the context of {client.pid}: {why}. Nothing was changed. "
        "Suspend it in full, or start the program on the direct path."
    )


def park(client: Client, free: int | None, circumstances: Circumstances) -> None:
    """Have the shim move a locked process's memory off the GPU: all of it, or `free` bytes."""
    from ckptscope.checkpoint.admission import needs

    advice = "Its memory is still on the GPU. Try again, or suspend it in full."
    try:
        if not channel.ask_by(client, orders.PARK if free is None else orders.park_part(free)):
            raise Error(f"Cannot park {client.pid}: the shim did not answer. {advice}")
    except channel.OrderFailed as failure:
        raise failure.kind.error(f"Cannot park {client.pid}: {failure.why}. {advice}") from None
    with suppress(OSError):
        needs.record(client, [], circumstances)


def restore(client: Client, state: State, pairs: Mapping[bytes, bytes], force: bool) -> None:
    from ckptscope.checkpoint.admission import needs
    from ckptscope.checkpoint.coordination import ledger

    if force:
        _pass_the_guard(client)
    _act(client, Action.RESTORE, {} if state == State.PARKED else needs.map_for(client, pairs))
    if state == State.FAILED:  # this driver does try again
        client.mark_ruined(False)
    ledger.forget(client)


def await_room(client: Client, seconds: float) -> bool:
    """Have a parked process's refill wait for GPU memory. Return whether its shim can."""
    with suppress(channel.OrderFailed):
        return bool(channel.ask_by(client, orders.await_room(seconds)))
    return False


def _pass_the_guard(client: Client) -> None:
    if channel.is_loaded(client.pid) and _understands_pipe(client):
        channel.ask(client.pid, orders.FORCE_RESTORE)


def unlock(client: Client) -> None:
    """Unlock, and if the driver fails that, try once more."""
    try:
        _act(client, Action.UNLOCK)
    except DriverError as error:
        if error.state != State.LOCKED:
            raise
        _act(client, Action.UNLOCK)
