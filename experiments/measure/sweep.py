"""Cycles of the built-in workload across sizes, modes and core counts, all in one process."""

import itertools
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ckptscope import text
from ckptscope.analysis.cycles import Comparison
from ckptscope.analysis.scaling import Sample, Sweep
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.process import Process
from ckptscope.checkpoint.shim import orders, preload, prepare
from ckptscope.checkpoint.shim.attach import shim_status
from ckptscope.checkpoint.shim.options import Options
from ckptscope.errors import Error, UsageError
from ckptscope.experiments.measure.driving import one_cycle
from ckptscope.experiments.measure.plan import DIRECT_MODES, CyclePlan, Narrator, cycle_note
from ckptscope.experiments.measure.workload import Data, Workload, measure_ceilings
from ckptscope.tracer import recording
from ckptscope.tracer.capture.meta import CycleNote
from ckptscope.tracer.capture.reader import CaptureFile

ONCE_ABOVE = 16 * text.GIB  # for the modes that copy on one thread, at seconds for each GiB


class Recipe(NamedTuple):
    settings: dict[str, str]
    prepared: bool = False
    slow: bool = False
    warmed: bool = False  # by an untimed cycle just before


RECIPES = {
    "stock": Recipe({"CKPTSCOPE_FAST": "0"}, slow=True),
    "huge-pages": Recipe({"CKPTSCOPE_COPY": "driver", "CKPTSCOPE_THREADS": "1"}, slow=True),
    "article": Recipe({"CKPTSCOPE_COPY": "driver"}, prepared=True, slow=True),
    "fast": Recipe({}),
    "prepared": Recipe({}, prepared=True),
    "floor": Recipe({}, prepared=True),
    "skip-zeros": Recipe({"CKPTSCOPE_SKIP_ZEROS": "1"}),
    "direct": Recipe({"CKPTSCOPE_DIRECT": "1"}),
    "direct-kept": Recipe({"CKPTSCOPE_DIRECT": "1", "CKPTSCOPE_KEEP": "1"}, warmed=True),
}


@dataclass(frozen=True)
class Grid:
    sizes: Sequence[int]
    modes: Sequence[str]
    cores: Sequence[int]
    repeat: int = 3

    def runs(self) -> Iterator[tuple[int, int, str]]:
        """Modes take turns, so that a slow minute on the host does not fall on one of them."""
        for size, turn, cores, mode in itertools.product(
            self.sizes, range(self.repeat), self.cores, self.modes
        ):
            once = RECIPES[mode].slow and size > ONCE_ABOVE
            if not once or (turn, cores) == (0, max(self.cores)):
                yield size, cores, mode


class HostCost(NamedTuple):
    cpu_s: float
    peak_bytes: int
    verified: bool | None
    note: CycleNote


def _cpu_seconds(pid: int) -> float:
    found = procfs.stat(pid)
    return found.cpu_ticks / os.sysconf("SC_CLK_TCK") if found else 0.0


def all_cores() -> int:
    return len(os.sched_getaffinity(0))


def confine(pid: int, cores: int) -> None:
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    for tid in procfs.numbered(f"/proc/{pid}/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(tid, allowed)


def _cycle(pid: int) -> None:
    one_cycle(Process(pid), CyclePlan.lock_timeout_ms, lambda _: None)


def _set_up(workload: Workload, mode: str, zero_share: float | None) -> None:
    pid, recipe = workload.pid, RECIPES[mode]
    plain = Options().settings() | {"CKPTSCOPE_COPY": "", "CKPTSCOPE_DIRECT": "0"}
    shim_status(pid, *orders.settings(plain | recipe.settings))
    workload.follow_path(direct=mode in DIRECT_MODES)
    if recipe.warmed:
        workload.refill(zero_share)
        _cycle(pid)
        prepare.await_background(pid)
    if mode == "floor":
        workload.ask("make_worthless")
    else:
        workload.refill(zero_share)


def _check_accelerated(note: CycleNote, size: int, mode: str) -> None:
    why_not = "" if RECIPES[mode].slow else note["fallback"]
    if mode in DIRECT_MODES and not note["direct"]["checkpoint"].get("total_bytes"):
        why_not = why_not or "the direct path found no memory that it can move"
    if why_not:
        raise Error(f"A {mode} cycle of {text.size(size)} was not accelerated: {why_not}.")


def measure(workload: Workload, size: int, mode: str, zero_share: float | None = None) -> HostCost:
    """Run one cycle. Its cost includes preparing before it, and the background work after it."""
    pid, recipe = workload.pid, RECIPES[mode]
    unburdened = procfs.memory_bytes(pid, "VmRSS")
    _set_up(workload, mode, zero_share)
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    cpu_s = _cpu_seconds(pid)
    resident = unburdened if recipe.warmed else procfs.memory_bytes(pid, "VmRSS")
    if recipe.prepared:
        try:
            prepare.prepare(pid)
        except Error:  # NVML does not know the process: leave room for its context
            prepare.prepare(pid, size + text.GIB)
    start_ns = time.monotonic_ns()
    _cycle(pid)
    note = cycle_note([pid], mode, start_ns, None if mode == "floor" else True)
    _check_accelerated(note, size, mode)
    cpu_s, peak = _cpu_seconds(pid) - cpu_s, procfs.memory_bytes(pid, "VmHWM") - resident
    if mode != "floor" and (wrong := workload.wrong_words()):
        raise Error(f"Verification failed: {wrong} words were wrong after a {mode} cycle.")
    if recipe.warmed:
        prepare.drop_buffer(pid)
    return HostCost(cpu_s, max(peak, 0), note["verified"], note)


def _environment(recorded: recording.Recording, modes: set[str]) -> dict[str, str]:
    direct = {"CKPTSCOPE_DIRECT": str(int(not modes.isdisjoint(DIRECT_MODES)))}
    return preload.environment(recorded.settings | direct, "floor" if "floor" in modes else "")


def run(runs: Sequence[tuple[int, int, str]], narrate: Narrator, data: Data | None = None) -> Sweep:
    """Time a cycle for each run, which is a size, a number of cores and a mode."""
    if max(cores for _, cores, _ in runs) > (available := all_cores()):
        raise UsageError(f"only {available} cores can be used here")
    costs, held = [], 0
    with tempfile.TemporaryDirectory(prefix="ckptscope-") as scratch:
        output = Path(scratch, "sweep.ckpt")
        with recording.for_launch(output, []) as recorded:
            recorded.meta["ceilings"] = measure_ceilings()
            with Workload(_environment(recorded, {mode for *_, mode in runs}), data) as workload:
                for index, (size, cores, mode) in enumerate(runs, 1):
                    narrate(
                        f"Cycle {index} of {len(runs)}: {text.size(size)}, {cores} cores, {mode}"
                    )
                    if size != held:
                        workload.resize(held := size)
                    confine(workload.pid, cores)
                    costs.append(measure(workload, size, mode))
            recorded.meta["cycles"] = [cost.note for cost in costs]
        cycles = [cycle for cycle in Comparison(CaptureFile(output)).cycles if cycle.note]
    if len(cycles) != len(runs):
        raise Error(f"The recording lost cycles. Free some space in {tempfile.gettempdir()}.")
    samples = [
        Sample.of(cycle, *run, cost.cpu_s, cost.peak_bytes, cost.verified)
        for run, cost, cycle in zip(runs, costs, cycles, strict=True)
    ]
    return Sweep(recorded.meta, samples)
