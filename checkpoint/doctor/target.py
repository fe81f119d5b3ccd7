"""What would block one process, and how long it should take."""

import time
from collections.abc import Iterator, Sequence

from ckptscope.checkpoint.admission import gpuroom, hostroom, needs
from ckptscope.checkpoint.doctor import forecast, holdings, machine
from ckptscope.checkpoint.doctor.finding import Finding, blocker, ok, unknown, warning
from ckptscope.checkpoint.driver import backends
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.control import ShimStatus
from ckptscope.checkpoint.host import nvml
from ckptscope.errors import Error
from ckptscope.text import size

_PATIENCE_S = 5.0


def _blocked(check: str, error: Error) -> Finding:
    """Our errors give the cause first and the remedy after it."""
    cause, _, remedy = str(error).replace(" Nothing was changed.", "").partition(". ")
    return blocker(check, cause.rstrip(".") + ".", remedy or "Check the pid with `nvidia-smi`.")


def _state(client: Client, state: str) -> Finding:
    detail = f"Process {client.pid} is {state}, by the {client.backend} backend."
    if state in ("running", "checkpointed"):
        return ok("process", detail)
    if state == "locked":
        return warning("process", detail, "`ckptscope resume` lets it run; `suspend` goes on.")
    return blocker("process", detail, "It takes no commands. If that lasts, restart it.")


def _libcuda(pid: int) -> Iterator[Finding]:
    own, module = backends.libcuda_version(pid), backends.module_version()
    if own and module and own != module:
        yield warning(
            "driver",
            f"Its libcuda is {own} and the kernel module is {module}.",
            "Use the host's libcuda, not a compatibility package or a copy in the image.",
        )


def _shim(client: Client, shim: ShimStatus | None) -> Finding:
    if client.backend == "api":
        detail = "The shim cannot be asked without the pipe."
        return unknown("accelerator", detail, "Run `ckptscope protocol check`.")
    if not shim:
        remedy = f"Start it with `ckptscope run`, or use `ckptscope boost --pid {client.pid}`."
        return warning("accelerator", "It is not loaded.", remedy)
    if shim.invalid_setting or not shim.fast:
        setting = shim.invalid_setting or "CKPTSCOPE_FAST"
        return warning("accelerator", "It is loaded but off.", f"Correct {setting}.")
    return ok("accelerator", "It is loaded and on.")


def _host_memory(client: Client, gpus: Sequence[nvml.Gpu], image: int) -> Finding:
    try:
        hostroom.check([client], gpus)
    except Error as refusal:
        return _blocked("host-memory", refusal)
    if not image or not (rooms := hostroom.rooms(client.pid)):
        return unknown(
            "host-memory",
            "NVML does not list it, so its size is unknown and a checkpoint is not checked.",
            "Run in the host's pid namespace, or leave as much host memory as it has on the GPU.",
        )
    return ok("host-memory", f"It holds {size(image)}; {size(min(rooms.values()))} is left.")


def _gpu_memory(client: Client, gpus: Sequence[nvml.Gpu], need: needs.Need) -> Finding:
    if not any(gpu.free_bytes is not None and gpu.uuid in need.held for gpu in gpus):
        remedy = "Make sure yourself that it fits: a restore that runs out is fatal."
        return unknown("gpu-memory", "NVML gives no free memory for its GPUs.", remedy)
    if refusal := gpuroom.shortfall(gpuroom.demands([client], {}, gpus), gpus, {}):
        return _blocked("gpu-memory", refusal)
    return ok("gpu-memory", f"A restore fits{', by an estimate' if need.estimated else ''}.")


def examine(
    client: Client, gpus: Sequence[nvml.Gpu], setups: dict[int, nvml.Setup]
) -> Iterator[Finding]:
    deadline = time.monotonic() + _PATIENCE_S
    try:
        state = client.state(lambda: time.monotonic() > deadline)
        shim = client.shim()
    except Error as error:
        yield _blocked("process", error)
        return
    yield _state(client, state)
    yield from _libcuda(client.pid)
    yield _shim(client, shim)
    if state == "checkpointed":
        need = needs.of(client, gpus)
        held = need.held
        image = max(held.values(), default=0) if need.estimated else sum(held.values())
        yield _gpu_memory(client, gpus, need)
    else:
        held = needs.held(client.pid, gpus)
        image = sum(held.values())
        yield _host_memory(client, gpus, image)
        try:
            gpuroom.check_workspace([client], gpus)
        except Error as refusal:
            yield _blocked("gpu-memory", refusal)
    yield from holdings.examine(client.pid, state, len(held) or len(gpus), shim)
    if image:
        setup = next((setups.get(gpu.number) for gpu in gpus if gpu.uuid in held), None)
        yield forecast.times(image, machine.usable_cores(client.pid), setup)
