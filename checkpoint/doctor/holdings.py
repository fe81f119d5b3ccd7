"""What a process holds of NVIDIA's that the driver's checkpoint cannot take along."""

from collections.abc import Container, Iterator, Sequence

from ckptscope.checkpoint.admission import imports
from ckptscope.checkpoint.doctor.examined import Examined
from ckptscope.checkpoint.doctor.finding import Finding, blocker, ok, unknown, warning
from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.checkpoint.shim.status import SharingStatus, ShimStatus
from ckptscope.text import MIB, size

_UVM_PER_CONTEXT = 2 * MIB  # every context maps this much of /dev/nvidia-uvm
_SHARED_MARKS = ("/dev/shm/cuda.shm", "/dev/shm/nccl-", "dmabuf", "/dev/nvidia-caps-imex")


def _listed(descriptors: dict[int, str], prefixes: tuple[str, ...]) -> str:
    return ", ".join(f"{fd} ({to})" for fd, to in descriptors.items() if to.startswith(prefixes))


def _managed(maps: list[procfs.Mapping], gpus: int) -> Iterator[Finding]:
    uvm = sum(m.end - m.start for m in maps if m.path == "/dev/nvidia-uvm")
    if uvm > _UVM_PER_CONTEXT * max(1, gpus):
        yield warning(
            "managed-memory",
            f"It maps {size(uvm)} of /dev/nvidia-uvm, which suggests managed memory. "
            "NVIDIA does not support checkpointing that, and a failed try may ruin the process.",
            "Use cudaMalloc in place of cudaMallocManaged, or free it first.",
        )


def _profiler(maps: list[procfs.Mapping]) -> Iterator[Finding]:
    """PyTorch loads CUPTI at import, and using it leaves no mark that can be seen from outside."""
    if any("/libcupti.so" in mapping.path for mapping in maps):
        yield unknown(
            "profiler",
            "It has loaded CUPTI, which profilers use. Once one has run in it, as torch.profiler "
            "does, the driver refuses to lock it (801), even after the profile has ended.",
            "If it has been profiled, restart it. `ckptscope lock` tells, and harms nothing.",
        )


def _kept(sharing: SharingStatus) -> Iterator[Finding]:
    if peers := sorted({*sharing.owners, *sharing.importers}):
        yield ok(
            "shared-memory",
            f"It has exported {size(sharing.exported_bytes)} and imported "
            f"{size(sharing.imported_bytes)}, which the direct path keeps shared with "
            f"{', '.join(map(str, peers))}.",
        )
    if sharing.lost_bytes:
        yield warning(
            "shared-memory",
            f"It has lost {size(sharing.lost_bytes)}, whose owner ended while it was suspended.",
            "Any use of that memory fails. Restart the job.",
        )


def outsiders(members: Sequence[Examined]) -> Iterator[Finding]:
    job = {m.client.pid: m.shim.sharing for m in members if m.shim and m.shim.sharing.pid}
    for pid, sharing in job.items():
        if others := imports.outsiders(sharing, job.values()):
            detail = f"{imports.describe_outsiders(pid, others)} A suspend is refused."
            yield blocker("shared-memory", detail, "Suspend them together.")._replace(pid=pid)


def preemption(members: Sequence[Examined], gpus: Sequence[nvml.Gpu]) -> Iterator[Finding]:
    """The restore of libcuda 580 and 590 leaves out the setting that allows it."""
    shims = {member.client.pid: member.shim.sharing for member in members if member.shim}
    ranks = {pid for pid, sharing in shims.items() if sharing.owners or sharing.importers}
    for gpu in gpus:
        if len(together := sorted(ranks & gpu.used_by.keys())) > 1:
            yield warning(
                "preemption",
                f"Processes {', '.join(map(str, together))} share memory on {gpu.uuid}. A restored "
                "context may no longer be preempted, and then kernels that wait for each other on "
                "one GPU, as an all-reduce's do, end in a launch failure.",
                "Park them with `suspend --keep-context`, or give each its own GPU. "
                "`ckptscope protocol check` says whether this driver has the fault.",
            )


def _shared(
    pid: int, shim: ShimStatus | None, job: Container[int], names: set[str]
) -> Iterator[Finding]:
    if why := imports.obstacle(pid, shim, job):
        yield blocker("shared-memory", f"{why} A checkpoint is refused.", f"{imports.REMEDY}.")
    elif shim and shim.sharing.pid:
        yield from _kept(shim.sharing)
    elif shared := sorted(name for name in names if any(mark in name for mark in _SHARED_MARKS)):
        yield warning(
            "shared-memory",
            f"It has {shared[0]} open, which suggests GPU memory shared with another process. "
            "A checkpoint may fail, or end that sharing.",
            "Close IPC handles and NCCL communicators first.",
        )
    elif why_unsure := imports.of(pid).why_unsure:
        yield unknown(
            "shared-memory",
            f"Whether it has imported GPU memory cannot be seen from here ({why_unsure}).",
            "The driver cannot restore such a process. Ask again where the GPU's devices are.",
        )


def _left_open(descriptors: dict[int, str], maps: list[procfs.Mapping], state: str) -> Finding:
    if state != "checkpointed":
        return unknown(
            "left-open",
            "Which NVIDIA descriptors outlast a checkpoint shows only after one.",
            "Before relying on CRIU, run this again on the suspended process.",
        )
    mapped = sorted({f"a mapping of {m.path}" for m in maps if m.path.startswith("/dev/nvidia")})
    if left := ", ".join(filter(None, (_listed(descriptors, ("/dev/nvidia",)), *mapped))):
        return warning(
            "left-open",
            f"It still holds {left}. CRIU cannot dump these.",
            "They come from NVML, a video or graphics library, or a parent. Shut that library "
            "down first (nvmlShutdown), or start children with `spawn`.",
        )
    return ok("left-open", "No NVIDIA descriptor or mapping is left.")


def examine(
    pid: int, state: str, gpus: int, shim: ShimStatus | None, job: Container[int]
) -> Iterator[Finding]:
    """`gpus` is how many GPUs the process uses. `job` has the pids that would be suspended."""
    descriptors, maps = procfs.descriptors(pid), procfs.mappings(pid)
    yield from _managed(maps, gpus)
    yield from _profiler(maps)
    yield from _shared(pid, shim, job, {*descriptors.values(), *(m.path for m in maps)})
    yield _left_open(descriptors, maps, state)
