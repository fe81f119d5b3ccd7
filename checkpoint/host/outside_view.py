"""What a process looks like from outside, at one moment."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckptscope.checkpoint.host import nvml, procfs

Span = tuple[int, int]


@dataclass(frozen=True)
class OutsideView:
    nvidia_mappings: list[procfs.Mapping]
    anonymous: list[Span]  # writable mappings, in order
    descriptors: dict[int, str]
    anonymous_bytes: int  # resident
    threads: list[str]
    in_nvml: bool | None  # None: there is no NVML
    gpu_bytes: int | None

    @property
    def nvidia_descriptors(self) -> list[int]:
        return [fd for fd, path in self.descriptors.items() if _is_nvidia(path)]


def _is_nvidia(path: str) -> bool:
    name = os.path.basename(path)
    device = name.removeprefix("nvidia")
    return device != name and (device.isdigit() or device.startswith(("ctl", "-uvm", "-cap")))


def snapshot(pid: int) -> OutsideView:
    mappings, gpus = procfs.mappings(pid), nvml.gpus()
    used = [gpu.used_by[pid] for gpu in gpus if pid in gpu.used_by]
    tasks = (procfs.stat(pid, tid) for tid in procfs.numbered(f"/proc/{pid}/task"))
    return OutsideView(
        nvidia_mappings=[mapping for mapping in mappings if _is_nvidia(mapping.path)],
        anonymous=[(m.start, m.end) for m in mappings if not m.path and m.permissions == "rw-p"],
        descriptors=procfs.descriptors(pid),
        anonymous_bytes=procfs.memory_bytes(pid, "RssAnon"),
        threads=[task.name for task in tasks if task],
        in_nvml=bool(used) if gpus else None,
        gpu_bytes=sum(used) if used else None,
    )


def _uncovered(span: Span, others: Sequence[Span]) -> Iterator[Span]:
    at, end = span
    for low, high in others:
        if low < end and at < high:
            if at < low:
                yield at, low
            at = high
    if at < end:
        yield at, end


def largest_new_mapping(before: OutsideView, after: OutsideView) -> Span | None:
    """By addresses and not by lines of /proc/PID/maps, in which neighbours merge."""
    new = (part for span in after.anonymous for part in _uncovered(span, before.anonymous))
    return max(new, key=lambda span: span[1] - span[0], default=None)
