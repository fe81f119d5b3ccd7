"""The GPUs and the host."""

import os
from collections.abc import Iterator, Sequence

from ckptscope.checkpoint.doctor.finding import Finding, ok, unknown, warning
from ckptscope.checkpoint.host import nvml, procfs, resources

LEAVE_MIG = "Use a whole GPU. `nvidia-smi -mig 0` ends the split, once nothing runs there."
_ENOUGH_CORES = 8  # with 4 the copy reaches less than half the rate that it has with 15


def _gpu(gpu: nvml.Gpu, setup: nvml.Setup) -> Iterator[Finding]:
    name = f"GPU {gpu.number} ({gpu.name})"
    if not (setup.generation and setup.width):
        yield unknown("link", f"NVML gives no link for {name}.", "Run `ckptscope ceiling`.")
    elif setup.width < (setup.best_width or 0) or setup.generation < (setup.best_generation or 0):
        yield warning(
            "link",
            f"{name} has {gpu.link}, and could do PCIe "
            f"{setup.best_generation or setup.generation}.0 x{setup.best_width or setup.width}.",
            "Check its slot, riser and firmware settings. `ckptscope ceiling` measures the link.",
        )
    else:
        yield ok("link", f"{name} has {gpu.link}.")
    enable = f"Run `nvidia-smi -i {gpu.number} -pm 1` as root, or start nvidia-persistenced."
    if setup.persistent is None:
        yield unknown("persistence", f"NVML gives no persistence mode for {name}.", enable)
    elif setup.persistent:
        yield ok("persistence", f"On for {name}.")
    else:
        detail = f"Off for {name}: a restore onto an otherwise unused GPU may be slow, or fail."
        yield warning("persistence", detail, enable)
    if setup.mig:
        detail = f"{name} is split by MIG, on which checkpoints are unsupported."
        yield warning("mig", detail, LEAVE_MIG)


def huge_pages(pid: int) -> Finding:
    mode = resources.huge_page_mode()
    if mode not in ("always", "madvise"):
        return warning(
            "huge-pages",
            "Transparent huge pages are off, so the staging buffer is slower to map.",
            f"Write `madvise` to {resources.HUGE_PAGES}.",
        )
    if resources.is_denied_huge_pages(pid):
        who = "Programs started from here inherit" if pid == os.getpid() else f"Process {pid} has"
        return warning(
            "huge-pages",
            f"{who} PR_SET_THP_DISABLE, so the staging buffer is slower to map.",
            "Clear it in the launcher or container runtime: prctl(PR_SET_THP_DISABLE, 0).",
        )
    return ok("huge-pages", f"Mode {mode}.")


def _cores(pid: int) -> Finding:
    if (count := resources.usable_cores(pid)) >= _ENOUGH_CORES:
        return ok("cores", f"{count} usable.")
    return warning(
        "cores",
        f"{count} usable, which limits the fast copy.",
        f"Widen the affinity or raise the CPU limit to {_ENOUGH_CORES} or more.",
    )


def _ptrace() -> Finding:
    scope = procfs.read("/proc/sys/kernel/yama/ptrace_scope").strip() or "0"
    can_trace_any = int(procfs.status(os.getpid()).get("CapEff", "0"), 16) >> 19 & 1
    if scope == "0" or (can_trace_any and scope != "3"):
        return ok("ptrace", f"We may attach to {'any' if can_trace_any else 'our own'} processes.")
    return warning(
        "ptrace",
        f"kernel.yama.ptrace_scope is {scope}: checkpoints work, but `boost`, `image` and CRIU "
        "cannot attach to a running process.",
        "Reboot with a lower scope." if scope == "3" else "Run those with CAP_SYS_PTRACE.",
    )


def examine(pid: int, gpus: Sequence[nvml.Gpu], setups: dict[int, nvml.Setup]) -> Iterator[Finding]:
    """Cores and huge pages are judged as `pid` sees them."""
    for gpu in gpus:
        if gpu.number in setups:
            yield from _gpu(gpu, setups[gpu.number])
    yield huge_pages(pid)
    yield _cores(pid)
    yield _ptrace()
