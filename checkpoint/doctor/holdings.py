"""What a process holds of NVIDIA's that the driver's checkpoint cannot take along."""

from collections.abc import Iterator

from ckptscope.checkpoint.doctor.finding import Finding, ok, unknown, warning
from ckptscope.checkpoint.host import procfs
from ckptscope.text import MIB, size

_UVM_PER_CONTEXT = 2 * MIB  # every context maps this much of /dev/nvidia-uvm
_SHARED_MARKS = ("/dev/shm/cuda.shm", "/dev/shm/nccl-", "dmabuf", "/dev/nvidia-caps-imex")


def _listed(descriptors: dict[int, str], prefixes: tuple[str, ...]) -> str:
    return ", ".join(f"{fd} ({to})" for fd, to in descriptors.items() if to.startswith(prefixes))


def _memory_kinds(maps: list[procfs.Mapping], names: set[str], gpus: int) -> Iterator[Finding]:
    uvm = sum(m.end - m.start for m in maps if m.path == "/dev/nvidia-uvm")
    if uvm > _UVM_PER_CONTEXT * max(1, gpus):
        yield warning(
            "managed-memory",
            f"It maps {size(uvm)} of /dev/nvidia-uvm, which suggests managed memory. "
            "NVIDIA does not support checkpointing that, and a failed try may ruin the process.",
            "Use cudaMalloc in place of cudaMallocManaged, or free it first.",
        )
    if shared := sorted(name for name in names if any(mark in name for mark in _SHARED_MARKS)):
        yield warning(
            "shared-memory",
            f"It has {shared[0]} open, which suggests GPU memory shared with another process. "
            "A checkpoint may fail.",
            "Close IPC handles and NCCL communicators first, and suspend all the ranks together.",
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


def examine(pid: int, state: str, gpus: int) -> Iterator[Finding]:
    """`gpus` is how many GPUs the process uses."""
    descriptors, maps = procfs.descriptors(pid), procfs.mappings(pid)
    yield from _memory_kinds(maps, {*descriptors.values(), *(m.path for m in maps)}, gpus)
    yield _left_open(descriptors, maps, state)
