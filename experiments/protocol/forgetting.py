"""What a restore forgets: settings of a new context that it leaves out, and the known effect."""

from dataclasses import dataclass

from ckptscope.checkpoint.process import Process
from ckptscope.experiments.measure.driving import Narrator, one_cycle
from ckptscope.experiments.measure.plan import CyclePlan
from ckptscope.experiments.measure.workload import Workload
from ckptscope.experiments.protocol import behaviour
from ckptscope.experiments.protocol.steps import session_of
from ckptscope.text import MIB
from ckptscope.tracer.capture.reader import CaptureFile

_LONG_KERNEL_BYTES = 32 * MIB  # one thread takes some tenths of a second to read this much
_SHORTEST_TELLING_S = 0.05  # a time slice is a few milliseconds


def settings_left_out(capture: CaptureFile) -> list[str]:
    """Return the controls named SET that the workload made as it started, and no restore made."""
    session, namer, rows = session_of(capture), behaviour.namer_for(capture), capture.rows()
    at_start = namer.names(rows[rows["start_ns"] < session["steps"][0]["start_ns"]])
    at_restore = namer.names(behaviour.phase_rows(rows, session)["restore"])
    return sorted(name for name in {*at_start.tolist()} - {*at_restore.tolist()} if "_SET_" in name)


@dataclass
class Wait:
    """How long a neighbour's tiny kernel took, beside one long kernel."""

    neighbour_s: float
    long_kernel_s: float

    @property
    def was_preempted(self) -> bool | None:
        """None if the long kernel was too short to tell."""
        if self.long_kernel_s < _SHORTEST_TELLING_S:
            return None
        return self.neighbour_s < self.long_kernel_s / 2


def _wait_beside(workload: Workload, neighbour: Workload) -> Wait:
    workload.ask("begin_long_kernel")
    return Wait(neighbour.ask("time_tiny_kernel"), workload.ask("end_long_kernel"))


def preemption(environment: dict[str, str], progress: Narrator) -> tuple[Wait, Wait]:
    """Return a neighbour's wait beside a new context, and beside the same one after a cycle."""
    progress("Timing a neighbour beside a long kernel, before and after a cycle")
    with Workload(environment) as workload, Workload(environment) as neighbour:
        workload.resize(_LONG_KERNEL_BYTES)
        neighbour.ask("time_tiny_kernel")  # the first one loads it
        before = _wait_beside(workload, neighbour)
        one_cycle(Process(workload.pid, backend="pipe"), CyclePlan.lock_timeout_ms, progress)
        return before, _wait_beside(workload, neighbour)
