"""Run a series of cycles in several modes, and leave the shims' settings as they were."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from ckptscope.checkpoint.coordination.hold import holding
from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.shim import orders
from ckptscope.checkpoint.shim.attach import shim_status
from ckptscope.checkpoint.shim.loans import Loans
from ckptscope.checkpoint.shim.overview import direct_outcomes
from ckptscope.checkpoint.shim.prepare import await_background, drop_buffer, has_direct_path
from ckptscope.checkpoint.shim.status import ShimStatus
from ckptscope.errors import Error
from ckptscope.experiments.measure.driving import cycle_together
from ckptscope.experiments.measure.workload import Workload
from ckptscope.tracer import host
from ckptscope.tracer.capture.meta import CycleNote
from ckptscope.tracer.recording import Recording

Narrator = Callable[[str], None]

STAGING_MODES = ("stock", "fast", "kept")
DIRECT_MODES = ("direct", "direct-kept")
# Each of these modes reuses what the cycle before it left, and that one starts with nothing.
_FOLLOWS = {"kept": "fast", "direct-kept": "direct"}


@dataclass(frozen=True)
class CyclePlan:
    """The cycles to run: `repeat` rounds of `modes`."""

    modes: Sequence[str] = ("stock",)
    repeat: int = 1
    lock_timeout_ms: int = 60_000

    @property
    def is_direct(self) -> bool:
        """Whether some cycle is to take the direct path."""
        return any(mode in DIRECT_MODES for mode in self.modes)


def _possible_modes(plan: CyclePlan, shims: Sequence[ShimStatus], narrate: Narrator) -> list[str]:
    if not plan.is_direct or any(map(has_direct_path, shims)):
        return list(plan.modes)
    started_with_it = [shim.direct for shim in shims if shim.direct.enabled]
    reasons = (each.why_not or "it has no allocation of 2 MiB or more" for each in started_with_it)
    why = next(reasons, "it was not started with it")
    if not (modes := [mode for mode in plan.modes if mode not in DIRECT_MODES]):
        raise Refused(f"The process cannot take the direct path: {why}. Nothing was changed.")
    if started_with_it:
        narrate(f"The direct modes are left out: {why}.")
    return modes


def _settings(was: ShimStatus, fast: bool, keep: bool, direct: bool) -> dict[str, str]:
    switches = {"CKPTSCOPE_FAST": fast, "CKPTSCOPE_KEEP": keep}
    if was.direct.enabled:
        switches["CKPTSCOPE_DIRECT"] = direct
    return {name: str(int(on)) for name, on in switches.items()}


def _direct_totals(shims: Sequence[ShimStatus], phase: str) -> dict[str, int | str | None]:
    """Bytes add up over the processes. Times do not, since they run side by side."""
    outcomes = [each[phase] for each in map(direct_outcomes, shims) if phase in each]
    totals: dict[str, int | str | None] = {}
    for name in outcomes[0]._fields if outcomes else ():
        values = [getattr(outcome, name) for outcome in outcomes]
        if name == "why_not":
            totals[name] = next(filter(None, values), None)
        else:
            totals[name] = max(values) if name.endswith("_ns") else sum(values)
    return totals


def cycle_note(pids: Sequence[int], mode: str, start_ns: int, verified: bool | None) -> CycleNote:
    """Describe the cycle that has just ended, once the shims' background work is done."""
    end_ns = time.monotonic_ns()
    shims = [await_background(pid) for pid in pids]  # or the next cycle would be charged for it
    if mode == "stock":
        shims = []
    reasons = [outcome.why_not for shim in shims for outcome in shim.outcomes.values()]
    note: CycleNote = {
        "mode": mode,
        "start_ns": start_ns,
        "end_ns": end_ns,
        "verified": verified,
        "background_ns": max((shim.background_ns for shim in shims), default=0),
        "fallback": "",
    }
    if mode in DIRECT_MODES:
        phases = ("checkpoint", "restore")
        note["direct"] = {phase: _direct_totals(shims, phase) for phase in phases}
        reasons = [str(each.get("why_not") or "") for each in note["direct"].values()] + reasons
    note["fallback"] = next(filter(None, reasons), "")
    return cast(CycleNote, {**host.conditions(pids), **note})


def _one_cycle(
    pids: Sequence[int], mode: str, plan: CyclePlan, narrate: Narrator, workload: Workload | None
) -> tuple[CycleNote, int]:
    """Return the cycle's note, and how many of the workload's words were wrong after it."""
    if workload:
        workload.follow_path(direct=mode in DIRECT_MODES)
        workload.refill()
    start_ns = time.monotonic_ns()
    cycle_together(pids, plan.lock_timeout_ms, narrate)
    wrong = workload.wrong_words() if workload else None
    return cycle_note(pids, mode, start_ns, None if wrong is None else not wrong), wrong or 0


def run_plan(
    pids: Sequence[int],
    plan: CyclePlan,
    recorded: Recording,
    narrate: Narrator,
    workload: Workload | None = None,
) -> None:
    """Run the plan's cycles on all the processes together, and note each in the recording."""
    with holding(pids), Loans() as loans:
        before = {pid: await_background(pid) for pid in pids}
        modes = _possible_modes(plan, [*before.values()], narrate) * plan.repeat
        starts_cold = {first for second, first in _FOLLOWS.items() if second in modes}
        for pid, was in before.items():
            tidying = [orders.RELEASE] if starts_cold and not was.keep else []
            loans.add(
                pid, *orders.settings(_settings(was, was.fast, was.keep, direct=True)), *tidying
            )
        notes = recorded.meta.setdefault("cycles", [])
        recorded.worth_keeping = True
        for index, mode in enumerate(modes):
            narrate(f"Cycle {index + 1} of {len(modes)}: {mode}")
            leaves_copy = any(after in _FOLLOWS for after in modes[index + 1 : index + 2])
            for pid, was in before.items():
                if mode in starts_cold:
                    drop_buffer(pid)
                fast, keep, direct = mode != "stock", leaves_copy or was.keep, mode in DIRECT_MODES
                shim_status(pid, *orders.settings(_settings(was, fast, keep, direct)))
            note, wrong = _one_cycle(pids, mode, plan, narrate, workload)
            notes.append(note)
            if wrong:
                raise Error(
                    f"Verification failed: {wrong} words were wrong after a {mode} cycle. "
                    "Do not use this mode on this machine, and please report it."
                )
