"""How much GPU memory a process holds, and so needs to be restored."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ckptscope.checkpoint.admission import ledger
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.text import MIB

_HOST_PID_NAMESPACE = 0xEFFFFFFC
_DRIFT = 16 * MIB  # its threads still run, and their small mappings merge with the image


class Need(NamedTuple):
    """Keyed by GPU UUID. An estimate charges the whole image to each GPU that may be the one."""

    held: dict[str, int]
    spare: dict[str, int]  # what was free beside it when it was checkpointed
    estimated: bool
    loose: bool = False  # it may be far too high


def held(pid: int, gpus: Sequence[nvml.Gpu]) -> dict[str, int]:
    return {gpu.uuid: gpu.used_by[pid] for gpu in gpus if pid in gpu.used_by}


def _spans(pid: int) -> list[int]:
    """Sizes of what could be the image: anonymous memory, a spill file, or both side by side."""
    sizes: list[int] = []
    last = None
    for mapping in procfs.mappings(pid):
        is_file = bool(mapping.path)
        if mapping.permissions != ("rw-s" if is_file else "rw-p") or mapping.path[:5] == "/dev/":
            continue
        joins = last and last.end == mapping.start and (is_file or last.path)
        sizes.append(mapping.end - mapping.start + (sizes.pop() if joins else 0))
        last = mapping
    return sorted(sizes)


def _outline(pid: int, used: dict[str, int]) -> list[int]:
    """This changes if somebody else restores the process and checkpoints it at another size."""
    least = sum(used.values()) // 2
    return [size for size in _spans(pid) if size >= least] if used else []


def record(client: Client, before: Sequence[nvml.Gpu]) -> None:
    """Call this after a checkpoint, with the GPUs as they were while the process was locked."""
    used = held(client.pid, before)
    left = [*used]
    if before and not (used and procfs.pid_namespace() == _HOST_PID_NAMESPACE):
        # NVML may be giving the host's pids, and then ours is missing or is somebody else's.
        after = nvml.gpus()
        if not used or held(client.pid, after):
            was = {gpu.uuid: gpu.free_bytes or 0 for gpu in before}
            used, left = {}, [g.uuid for g in after if (g.free_bytes or 0) > was.get(g.uuid, 0)]
    spare = {gpu.uuid: gpu.free_bytes or 0 for gpu in before if gpu.uuid in left}
    ledger.remember(client, {"held": used, "spare": spare, "outline": _outline(client.pid, used)})


def _visible(pid: int, gpus: Sequence[nvml.Gpu]) -> list[str]:
    """CUDA numbers GPUs as NVML does only if they are all of one kind, or if it is told to."""
    words = [w.strip() for w in (procfs.variable(pid, "CUDA_VISIBLE_DEVICES") or "").split(",")]
    same_order = (
        len({gpu.name for gpu in gpus}) == 1
        or procfs.variable(pid, "CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    )
    named = [
        gpu.uuid
        for gpu in gpus
        if (same_order and str(gpu.number) in words)
        or any(word.startswith("GPU-") and gpu.uuid.startswith(word) for word in words)
    ]
    return named if len(named) == len(words) else [gpu.uuid for gpu in gpus]


def of(client: Client, gpus: Sequence[nvml.Gpu]) -> Need:
    """For a checkpointed process."""
    candidates = []
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        found = ledger.recall(client) or {}
        if not found["held"]:
            candidates = [*found["spare"]]
        else:
            sizes = zip(found["outline"], _outline(client.pid, found["held"]), strict=True)
            if all(abs(then - now) <= _DRIFT for then, now in sizes):
                return Need(found["held"], found["spare"], estimated=False)
    candidates = candidates or _visible(client.pid, gpus)
    shim = client.shim()
    exact = shim.staging_bytes if shim else 0
    image = exact or max(_spans(client.pid), default=0)
    loose = not exact or len(candidates) > 1
    return Need(dict.fromkeys(candidates, image), {}, estimated=True, loose=loose)
