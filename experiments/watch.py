"""Drive one cycle, and look at the process from outside after each phase."""

from dataclasses import dataclass, field
from typing import Any

from ckptscope.checkpoint.driver.results import not_running
from ckptscope.checkpoint.host.outside_view import Snapshot, largest_new_mapping, snapshot
from ckptscope.checkpoint.process import Process
from ckptscope.experiments.measure.driving import Progress, one_cycle
from ckptscope.image.bounds import Bounds, from_shim


@dataclass
class Watched:
    pid: int
    after: dict[str, Snapshot] = field(default_factory=dict)  # `running` is before the lock
    staging: Bounds | None = None

    def as_json(self) -> dict[str, Any]:
        found = self.staging
        return {
            "pid": self.pid,
            "staging": found
            and {"address": found.address, "bytes": found.length, "bounds": found.source},
            "phases": [
                {
                    "phase": phase,
                    "nvidia_mappings": len(seen.nvidia_mappings),
                    "nvidia_mapped_bytes": sum(m.end - m.start for m in seen.nvidia_mappings),
                    "nvidia_descriptors": len(seen.nvidia_descriptors),
                    "eventfds": sum("[eventfd]" in path for path in seen.descriptors.values()),
                    "anonymous_bytes": seen.anonymous_bytes,
                    "threads": seen.threads,
                    "in_nvml": seen.in_nvml,
                    "gpu_bytes": seen.gpu_bytes,
                }
                for phase, seen in self.after.items()
            ],
        }


class _Observed(Process):
    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self.seen = Watched(self.pid)

    def look(self, phase: str) -> None:
        self.seen.after[phase] = snapshot(self.pid)

    def checkpoint(self, *arguments: Any, **options: Any) -> None:
        self.look("lock")
        super().checkpoint(*arguments, **options)

    def restore(self, *arguments: Any, **options: Any) -> None:
        try:
            if "checkpoint" not in self.seen.after:
                self.look("checkpoint")
                self.seen.staging = self._staging()
        finally:  # whatever goes wrong in looking, the process must come back
            super().restore(*arguments, **options)
        self.look("restore")

    def _staging(self) -> Bounds | None:
        new = largest_new_mapping(self.seen.after["lock"], self.seen.after["checkpoint"])
        return from_shim(self.pid) or (new and Bounds(new[0], new[1] - new[0], "estimate"))


def watch(pid: int, lock_timeout_ms: int, progress: Progress) -> Watched:
    process = _Observed(pid)
    if (state := process.state()) != "running":
        raise not_running(process.pid, "watch a cycle of", state)
    process.look("running")
    one_cycle(process, lock_timeout_ms, progress)
    process.look("unlock")
    return process.seen
