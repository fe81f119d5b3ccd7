"""Look at many processes at once, without waiting behind any step."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ckptscope.checkpoint.admission import needs
from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import NoProcess
from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.checkpoint.shim import channel, glance
from ckptscope.checkpoint.transition import parallel
from ckptscope.errors import Error


class ProcessInfo(NamedTuple):
    """One of this machine's CUDA processes.

    `gpus` are the UUIDs of the GPUs that it is on, or that it was on if it is suspended.
    `gpu_bytes` is what it holds on them, and `needed_bytes` what a resume would take besides; each
    is None if it is not known. `host_bytes` is its resident memory, with any image. `shim` is
    "direct", "fast", "loaded" or None. If its state is unknown, `error` and `code` say why.
    """

    pid: int
    state: State
    gpus: tuple[str, ...]
    gpu_bytes: int | None
    needed_bytes: int | None
    host_bytes: int
    shim: str | None
    name: str
    error: str | None
    code: str | None


def states_or_errors(clients: Sequence[Client]) -> dict[int, State | Error]:
    """Return the state of each process, or the error that asking for it gave."""

    def ask(client: Client) -> tuple[int, State | Error]:
        try:
            return client.pid, glance.state(client)
        except Error as error:
            return client.pid, error

    return dict(parallel.ask_each(clients, ask))


def state_of(found: State | Error) -> State:
    if isinstance(found, State):
        return found
    return State.EXITED if isinstance(found, NoProcess) else State.UNKNOWN


def states(clients: Sequence[Client]) -> dict[int, State]:
    return {pid: state_of(found) for pid, found in states_or_errors(clients).items()}


def _describe(client: Client, gpus: Sequence[nvml.Gpu]) -> ProcessInfo:
    pid, error, shim = client.pid, None, None
    held, needed, is_known = needs.held(pid, gpus), {}, False
    try:
        state, shim = glance.glance(client, linger_s=0)
        if state in (State.CHECKPOINTED, State.PARKED):
            needed = (need := needs.judge(client, shim, gpus)).held
            is_known = bool(needed) or need.empty or need.parked
    except Error as failure:
        state, error = state_of(failure), failure
    if shim and shim.direct.enabled:
        mode: str | None = "direct"
    else:
        mode = "fast" if shim and shim.fast else "loaded" if channel.is_loaded(pid) else None
    total = sum(needed.values())
    if needed and need.loose:  # the whole of it is charged to each GPU that may be the one
        total = max(needed.values())
    return ProcessInfo(
        pid=pid,
        state=state,
        gpus=tuple(held or needed),
        gpu_bytes=sum(held.values()) if held or state == State.CHECKPOINTED else None,
        needed_bytes=total if is_known or state in (State.RUNNING, State.LOCKED) else None,
        host_bytes=procfs.memory_bytes(pid, "VmRSS"),
        shim=mode,
        name=found.name if (found := procfs.stat(pid)) else "",
        error=str(error) if error else None,
        code=error.code if error else None,
    )


def processes() -> list[ProcessInfo]:
    """Return this machine's CUDA processes, suspended ones too, in the order of their pids.

    It sees those of our pid namespace, and never waits for one that is in the middle of a step.
    """
    clients, gpus = [], nvml.gpus()
    for pid in filter(service.find_service_thread, procfs.numbered("/proc")):
        with suppress(NoProcess):
            clients.append(Client(pid))
    found = parallel.ask_each(clients, lambda client: _describe(client, gpus))
    return [each for each in found if each.state != State.EXITED]
