"""Drive one cycle, and look at the process from outside after each phase."""

from dataclasses import dataclass, field
from typing import Any

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host.outside_view import OutsideView, largest_new_mapping, snapshot
from ckptscope.experiments.measure.driving import Narration, Narrator, cycle, round_trip
from ckptscope.image.bounds import Bounds, from_shim


@dataclass
class Watched:
    pid: int
    after: dict[str, OutsideView] = field(default_factory=dict)  # `running` is before the lock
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


class _Watcher(Narration):
    def __init__(self, pid: int, narrate: Narrator) -> None:
        super().__init__(narrate)
        self.seen = Watched(pid)

    def step_ended(self, step: str, seconds: float) -> None:
        seen = self.seen
        seen.after[step] = snapshot(seen.pid)
        if step == "checkpoint":
            new = largest_new_mapping(seen.after["lock"], seen.after["checkpoint"])
            seen.staging = from_shim(seen.pid) or (
                new and Bounds(new[0], new[1] - new[0], "estimate")
            )


def watch(pid: int, lock_timeout_ms: int, narrate: Narrator) -> Watched:
    client = Client(pid)
    watcher = _Watcher(client.pid, narrate)
    with round_trip([client], "cycle", "watch a cycle of", watcher) as run:
        watcher.seen.after["running"] = snapshot(client.pid)
        cycle(run, lock_timeout_ms, narrate)
    return watcher.seen
