"""All the findings for a machine, and for a tree of processes on it."""

import os
from collections.abc import Iterator

from ckptscope.checkpoint.doctor import drivers, holdings, machine, room, target
from ckptscope.checkpoint.doctor.criu import tree
from ckptscope.checkpoint.doctor.finding import Finding, blocked_by
from ckptscope.checkpoint.driver import backends, service
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.errors import Error


def doctor(pid: int | None = None, *, backend: str | None = None) -> list[Finding]:
    """Return findings on whether checkpoints will work, how fast, and what to change.

    Without `pid`, the machine is examined: the driver, the GPUs, huge pages, cores and ptrace
    rules. With it, so is every CUDA process at or below that process, and every process that CRIU
    would have to dump with them. `backend` is "pipe" or "api", as for `Process`.

    Nothing is changed, and what is wrong is a finding rather than an exception. A checkpoint or a
    restore would fail if any finding's `level` is `"blocker"`. Raises `NoProcess` if there is no
    such process.

        for finding in ckptscope.doctor(4121):
            if finding.level != "ok":
                print(finding.detail, finding.remedy)
    """
    backend = backends.requested(backend)
    root = None if pid is None else procfs.process_of(pid)
    pids = [] if root is None else service.members([root], tree=True)
    with nvml.kept_open():
        gpus, setups = nvml.gpus(), nvml.setups()
        first = pids[0] if pids and service.find_service_thread(pids[0]) else None
        found = [
            *drivers.examine(first, len(gpus)),
            *machine.examine(first or os.getpid(), gpus, setups),
        ]
    if root is not None:
        found += [*_processes(pids, backend, gpus, setups), *tree.examine(root)]
    return found


def _processes(
    pids: list[int], backend: str | None, gpus: list[nvml.Gpu], setups: dict[int, nvml.Setup]
) -> Iterator[Finding]:
    members = []
    for pid in pids:
        try:
            member = target.look_at(Client(pid, backend))
            found = [*target.examine(member, pids, gpus, setups)]
            members.append(member)
        except ProcessLookupError:  # it ended while we looked
            continue
        except Error as error:
            found = [blocked_by("process", error)]
        yield from (finding._replace(pid=pid) for finding in found)
    yield from holdings.outsiders(members)
    yield from holdings.preemption(members, gpus)
    yield from room.examine(members, gpus)
