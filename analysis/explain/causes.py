"""Name the cause of a loss, with its evidence and what to change."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ckptscope import text
from ckptscope.analysis.cycles import Cycle
from ckptscope.analysis.explain.costs import STALL_FACTOR, Cost, Costs

# On an H100 and an H200 the copy comes near the link from about this many threads.
ENOUGH_THREADS = 8

# For each kind of cause, its title and what to change.
KINDS = {
    "long_kernel": (
        "A long kernel under the lock",
        "Let the program finish its work first, or make its kernels shorter. A timeout on the "
        "lock bounds the wait.",
    ),
    "page_faults": (
        "Page faults",
        "Have the memory ready: start the program with `ckptscope run --keep`, or run "
        "`ckptscope prepare` before the checkpoint.",
    ),
    "no_huge_pages": (
        "No huge pages",
        "Set /sys/kernel/mm/transparent_hugepage/enabled to madvise or always, and do not start "
        "the program with PR_SET_THP_DISABLE. A kept buffer also avoids these faults.",
    ),
    "stalls": (
        "Stalls in the copy",
        "Most likely something else had the copy's cores, or the process was stopped. Keep "
        "other work off those cores, check its CPU quota, or lower CKPTSCOPE_THREADS.",
    ),
    "few_cores": (
        "Too few cores",
        f"Let the process use at least {ENOUGH_THREADS} cores, by its affinity, its CPU quota and "
        "CKPTSCOPE_THREADS. The direct path (`ckptscope run --direct`) needs fewer.",
    ),
    "slow_copy": (
        "A slow copy throughout",
        "Look for other users of the memory or the link, and for a GPU on another NUMA node "
        "than the process. `ckptscope doctor` checks the link.",
    ),
    "store": (
        "The store",
        "Put it on a faster disk, leave room for it in the page cache, or suspend to host memory.",
    ),
    "more_data": (
        "More data to move",
        "More of its memory had changed. `ckptscope prepare` copies ahead while the program runs.",
    ),
    "stock_path": (
        "The stock path's one thread",
        "Start the program with `ckptscope run`, or use `ckptscope boost`, to split the copy.",
    ),
    "fallback": (
        "A fall back to the stock path",
        "Remove the reason. `ckptscope status` shows it after each cycle, and "
        "`ckptscope protocol check` tests a new driver.",
    ),
    "slow_call": (
        "A slow call",
        "The time is in the driver. Look for other processes that start, stop or poll the GPU, "
        "and turn persistence mode on. `ckptscope show` has the call's arguments.",
    ),
    "unknown": (
        "Time outside any call, of unknown cause",
        "The thread was in libcuda's own code, or was not running. Check the machine's load, and "
        "whether a debugger or a signal stopped the process.",
    ),
}


@dataclass(frozen=True)
class Scene:
    """The phase of the process in which most of a loss fell."""

    cycle: Cycle
    costs: Costs
    siblings: list[Costs]  # the same phase in cycles like it; empty if the loss is to the link
    link: float | None  # bytes a second
    cores: int | None
    huge_pages: bool | None

    @property
    def name(self) -> str:
        return self.costs.phase.phase.name

    @property
    def is_stock(self) -> bool:
        """One rank may have had the driver's own path while the rest of its job did not."""
        return self.costs.phase.mode == "stock"

    def usual(self, measure: Callable[[Costs], float]) -> float:
        return usual(map(measure, self.siblings))

    def against(self, measure: Callable[[Costs], float], spell: Callable[[float], str]) -> str:
        return f", against {spell(self.usual(measure))} in its siblings" if self.siblings else ""


class Suspect(NamedTuple):
    kind: str
    evidence: str


def usual(values: Iterable[float]) -> float:
    """Return the upper median of the siblings' values, so that the middle of three lost nothing."""
    return statistics.median_high(list(values) or [0])


def _threads(count: float) -> str:
    return f"{count:.0f} thread{'s' * (count != 1)}"


def _kernel(scene: Scene) -> Suspect:
    waited = text.duration(scene.costs.ns[Cost.KERNEL])
    against = scene.against(lambda costs: costs.ns[Cost.KERNEL], text.duration)
    also = "" if scene.cycle.mode == "stock" else ", and for the accelerator's background work"
    return Suspect(
        "long_kernel", f"The lock took {waited}{against}. It waits for running kernels{also}."
    )


def _faults(scene: Scene) -> Suspect:
    phase, spent_ns = scene.costs.phase, scene.costs.ns[Cost.FAULTS]
    verb = "Giving back" if phase.parts_ns["unmap"] > spent_ns / 2 else "Faulting in"
    memory = text.size(phase.staging_bytes)
    against = scene.against(lambda costs: costs.ns[Cost.FAULTS], text.duration)
    evidence = f"{verb} {memory} in the {scene.name} took {text.duration(spent_ns)}{against}."
    if not scene.is_stock and scene.huge_pages is False:
        return Suspect("no_huge_pages", f"{evidence} The process gets no transparent huge pages.")
    return Suspect("page_faults", evidence)


def _stalls(scene: Scene) -> Suspect:
    stalls, (fewest, most) = scene.costs.stalls, scene.costs.threads
    against = scene.against(lambda costs: costs.stalls.stalled, "{:.0f}".format)
    evidence = (
        f"In the {scene.name}, {stalls.stalled} of {stalls.chunks} chunks took over "
        f"{STALL_FACTOR} times the usual {text.duration(stalls.typical_ns)}{against}. "
        f"The longest took {text.duration(stalls.longest_ns)}."
    )
    if fewest < most * 0.5:
        evidence += f" The copy shed workers, from {most} to {_threads(fewest)}."
    return Suspect("stalls", evidence)


def _rate(costs: Costs) -> float:
    return costs.flow_bytes * 1e9 / max(costs.ns[Cost.COPY], 1)


def _copy(scene: Scene) -> Suspect:
    moved, threads = scene.costs.flow_bytes, scene.costs.threads[1]
    if scene.siblings and moved > 1.2 * scene.usual(lambda costs: costs.flow_bytes):
        against = scene.against(lambda costs: costs.flow_bytes, text.size)
        return Suspect("more_data", f"The {scene.name} moved {text.size(moved)}{against}.")
    evidence = f"The {scene.name} copied at {text.rate(_rate(scene.costs))} on {_threads(threads)}"
    if scene.siblings:
        usual_threads = scene.usual(lambda costs: costs.threads[1])
        evidence += f", its siblings at {text.rate(scene.usual(_rate))} on {usual_threads:.0f}."
        kind = "few_cores" if threads < usual_threads else "slow_copy"
    else:
        evidence += (
            f", and the link does {text.rate(scene.link)}."
            if scene.link
            else ". The link was not measured, so the loss is an upper estimate."
        )
        few = "few_cores" if threads < ENOUGH_THREADS else "slow_copy"
        kind = "stock_path" if scene.is_stock else few
        if kind == "slow_copy" and scene.cycle.mode == "direct" and scene.name != "restore":
            kind = "no_huge_pages" if scene.huge_pages is False else "page_faults"
            evidence += " With no kept copy, the transfer faults in its host memory as it goes."
    if kind == "few_cores" and scene.cores:
        evidence += f" The process could use {scene.cores} core{'s' * (scene.cores != 1)}."
    return Suspect(kind, evidence)


def _store(scene: Scene) -> Suspect:
    phase, spent_ns = scene.costs.phase, scene.costs.ns[Cost.STORE]
    against = scene.against(lambda costs: costs.ns[Cost.STORE], text.duration)
    evidence = f"In the {scene.name}, the store took {text.duration(spent_ns)}{against}."
    if transfer_ns := spent_ns - phase.parts_ns.get("store", 0):
        moved = text.size(phase.direct.moved)
        evidence += f" Of that, {text.duration(transfer_ns)} was the transfer of {moved}."
    return Suspect("store", evidence)


def _calls(scene: Scene) -> Suspect:
    def total(name: str) -> Callable[[Costs], float]:
        return lambda costs: costs.calls[name].total_ns if name in costs.calls else 0

    calls = scene.costs.calls
    if scene.siblings:
        name = max(calls, key=lambda name: calls[name].total_ns - scene.usual(total(name)))
    else:
        name = max(calls, key=lambda name: calls[name].longest_ns)
    found, against = calls[name], scene.against(total(name), text.duration)
    evidence = f"In the {scene.name}, {name} took {text.duration(found.total_ns)}{against}."
    if found.calls > 1:
        evidence += (
            f" The longest of its {found.calls} calls took {text.duration(found.longest_ns)}."
        )
    lost_ns = scene.costs.ns[Cost.CALLS] - scene.usual(lambda costs: costs.ns[Cost.CALLS])
    if (
        scene.siblings
        and (others_ns := lost_ns - found.total_ns + scene.usual(total(name))) > lost_ns / 4
    ):
        evidence += f" Its other calls lost {text.duration(others_ns)} together."
    return Suspect("slow_call", evidence)


def _rest(scene: Scene) -> Suspect:
    spent, longest = scene.costs.ns[Cost.REST], scene.costs.longest_gap_ns
    against = scene.against(lambda costs: costs.ns[Cost.REST], text.duration)
    return Suspect(
        "unknown",
        f"The {scene.name} spent {text.duration(spent)} between recorded calls{against}. "
        f"The longest gap was {text.duration(longest)}.",
    )


FINDERS: dict[Cost, Callable[[Scene], Suspect]] = {
    Cost.KERNEL: _kernel,
    Cost.FAULTS: _faults,
    Cost.STALLS: _stalls,
    Cost.COPY: _copy,
    Cost.STORE: _store,
    Cost.CALLS: _calls,
    Cost.REST: _rest,
}
