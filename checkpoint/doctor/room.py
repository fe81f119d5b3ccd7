"""Whether the next step of all the processes together would fit, on the host and on the GPUs."""

import os
from collections.abc import Iterator, Sequence

from ckptscope.checkpoint.admission import gpuroom, hostroom, needs
from ckptscope.checkpoint.doctor.examined import Examined
from ckptscope.checkpoint.doctor.finding import Finding, blocked_by, blocker, ok, unknown
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.host import cgroups, nvml, procfs
from ckptscope.errors import Error
from ckptscope.text import size


def _sees_memory_limit(pid: int) -> bool:
    """A container sees only its own cgroup, as the root of the mount, and not its neighbour's."""
    groups = procfs.lines(f"/proc/{pid}/cgroup")
    entries = [line.split(":", 2)[1:] for line in groups]
    in_version_1 = [("memory", path) for names, path in entries if "memory" in names.split(",")]
    for mount, path in in_version_1 or [("", path) for names, path in entries if not names]:
        if groups == procfs.lines("/proc/self/cgroup") and ".." not in path.split("/"):
            path = ""
        folder = f"{cgroups.MOUNT}/{mount}{path}"
        return ".." not in path.split("/") and os.path.exists(f"{folder}/cgroup.procs")
    return True


def _host_memory(clients: Sequence[Client], gpus: Sequence[nvml.Gpu]) -> Finding:
    try:
        hostroom.check(clients, gpus)
    except Error as refusal:
        return blocked_by("host-memory", refusal)
    held = {client.pid: sum(needs.held(client.pid, gpus).values()) for client in clients}
    rooms = [room for pid in held for room in hostroom.rooms(pid).values()]
    if unlisted := [pid for pid, amount in held.items() if not amount or not rooms]:
        return unknown(
            "host-memory",
            f"NVML does not list {unlisted[0]}, so its size is unknown.",
            "Run in the host's pid namespace, or leave as much host memory as it has on the GPU.",
        )
    holds = f"{'It holds' if len(held) == 1 else 'They hold'} {size(sum(held.values()))}"
    if hidden := [pid for pid in held if not _sees_memory_limit(pid)]:
        return unknown(
            "host-memory",
            f"{holds}, but the cgroup of {hidden[0]} and its memory limit are hidden from here.",
            "Run this in its container or on the host, or see to it that its limit leaves room.",
        )
    return ok("host-memory", f"{holds}; {size(min(rooms))} is left.")


def _restore(clients: Sequence[Client], gpus: Sequence[nvml.Gpu]) -> Finding:
    try:
        wanted = gpuroom.demands(clients, {}, gpus)
    except Error as refusal:
        return blocked_by("gpu-memory", refusal)
    if shortfall := gpuroom.shortfall(wanted, gpus, {}):
        return blocked_by("gpu-memory", shortfall)
    if not wanted or not wanted.keys() <= {g.uuid for g in gpus if g.free_bytes is not None}:
        remedy = "Make sure yourself that it fits: a restore that runs out is fatal."
        return unknown("gpu-memory", "NVML gives no free memory for its GPUs.", remedy)
    estimated = any(demand.estimated for demand in wanted.values())
    return ok("gpu-memory", f"A restore fits{', by an estimate' if estimated else ''}.")


def _refill(parked: Sequence[Examined], gpus: Sequence[nvml.Gpu]) -> Iterator[Finding]:
    for gpu in gpus:
        away = sum(member.shim.direct.away.get(gpu.uuid, 0) for member in parked if member.shim)
        if away and gpu.free_bytes is not None:
            detail = f"Resuming takes {size(away)} on GPU {gpu.number}"
            detail += f", and {size(gpu.free_bytes)} is free."
            remedy = "Free some memory. A try without room does a parked process no harm."
            fits = away <= gpu.free_bytes
            yield ok("gpu-memory", detail) if fits else blocker("gpu-memory", detail, remedy)


def examine(members: Sequence[Examined], gpus: Sequence[nvml.Gpu]) -> Iterator[Finding]:
    if on_gpu := [member.client for member in members if member.is_on_gpu]:
        yield _host_memory(on_gpu, gpus)
        try:
            gpuroom.check_workspace(on_gpu, gpus)
        except Error as refusal:
            yield blocked_by("gpu-memory", refusal)
    yield from _refill([member for member in members if member.state == State.PARKED], gpus)
    if off_gpu := [member.client for member in members if member.state == State.CHECKPOINTED]:
        yield _restore(off_gpu, gpus)
