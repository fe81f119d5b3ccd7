"""What would block one CUDA process, and how long it should take."""

import time
from collections.abc import Container, Iterator, Sequence

from ckptscope.checkpoint.admission import needs
from ckptscope.checkpoint.doctor import forecast, holdings, machine, shim
from ckptscope.checkpoint.doctor.examined import Examined
from ckptscope.checkpoint.doctor.finding import Finding, blocker, ok, unknown, warning
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.host import nvml, resources
from ckptscope.checkpoint.shim import channel, glance, orders

_PATIENCE_S = 5.0


def look_at(client: Client) -> Examined:
    """Ask for its state, waiting a little for a step to end, and have its guard try itself out."""
    deadline = time.monotonic() + _PATIENCE_S
    while (seen := glance.glance(client)).state.is_passing and time.monotonic() < deadline:
        time.sleep(0.05)
    status = seen.shim
    if status and seen.state == State.RUNNING:
        deadline = time.monotonic() + _PATIENCE_S
        wanted = [orders.SURVEY_GPUS] if status.guard.on else []
        wanted += [orders.FIND_OUTSIDERS] if orders.FIND_OUTSIDERS.name in status.features else []
        status = channel.ask_by(client, *wanted, give_up=lambda: time.monotonic() > deadline)
    return Examined(client, seen.state, status)


def _state(member: Examined) -> Finding:
    client, state, _ = member
    detail = f"Process {client.pid} is {state}, by the {client.backend} backend."
    if state in (State.RUNNING, State.CHECKPOINTED):
        return ok("process", detail)
    if state in (State.LOCKED, State.PARKED):
        return warning("process", detail, "`ckptscope resume` lets it run; `suspend` goes on.")
    if state == State.FAILED:
        return blocker(
            "process",
            f"{detail} The driver has given up on it, as after a restore without room.",
            "Restart the program: it cannot be restored.",
        )
    if state.is_passing:
        return unknown("process", detail, "Ask again when that has ended.")
    return blocker("process", detail, "It takes no commands. If that lasts, restart it.")


def _mig(
    member: Examined, used: Sequence[nvml.Gpu], setups: dict[int, nvml.Setup]
) -> Iterator[Finding]:
    if used and all(gpu.number in setups and setups[gpu.number].mig for gpu in used):
        yield blocker(
            "mig",
            f"Process {member.client.pid} is on a GPU that is split by MIG, which is unsupported.",
            machine.LEAVE_MIG,
        )


def examine(
    member: Examined, job: Container[int], gpus: Sequence[nvml.Gpu], setups: dict[int, nvml.Setup]
) -> Iterator[Finding]:
    pid, image = member.client.pid, 0
    yield _state(member)
    if member.state == State.CHECKPOINTED:
        need = needs.of(member.client, gpus)
        held = need.held
        image = max(held.values(), default=0) if need.estimated else sum(held.values())
    elif member.is_on_gpu:
        held = needs.held(pid, gpus)
        image = sum(held.values())
    else:
        return
    used = [gpu for gpu in gpus if gpu.uuid in held] or gpus
    yield from _mig(member, used, setups)
    yield from shim.examine(member)
    yield from holdings.examine(pid, member.state, len(used), member.shim, job)
    if image and not (member.shim and member.shim.direct.enabled):
        setup = setups.get(used[0].number) if used else None
        yield forecast.times(image, resources.usable_cores(pid), setup)
