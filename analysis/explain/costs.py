"""Split a phase's time into the costs that `explain` weighs. No nanosecond is in two of them."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ckptscope.analysis.breakdown import REST, Breakdown, Integers
from ckptscope.decoders.names import Namer
from ckptscope.decoders.stream import step_name
from ckptscope.tracer.capture.jsonl_records import call_name
from ckptscope.tracer.capture.records import Flag, Kind, Rows, Step

# A chunk stalled if it took this many times as long as the phase's typical one.
STALL_FACTOR = 2
_FEWEST_CHUNKS = 4  # to tell what is typical


class Cost(Enum):
    KERNEL = auto()  # waiting in the lock
    FAULTS = auto()  # getting host memory, and giving it back
    STALLS = auto()
    COPY = auto()  # without the stalls
    STORE = auto()  # with the transfers to and from it
    CALLS = auto()
    REST = auto()


class Stalls(NamedTuple):
    lost_ns: int = 0
    stalled: int = 0
    chunks: int = 0
    typical_ns: int = 0
    longest_ns: int = 0


class Calls(NamedTuple):
    """The calls of one name in a phase."""

    total_ns: int
    longest_ns: int
    calls: int


@dataclass
class Costs:
    phase: Breakdown
    ns: dict[Cost, int]
    stalls: Stalls
    calls: dict[str, Calls]
    threads: tuple[int, int]  # the fewest and the most that shared a whole chunk
    longest_gap_ns: int  # of those in `Cost.REST`
    stored_bytes: int  # that crossed the link in `Cost.STORE`

    @property
    def flow_bytes(self) -> int:
        """Return what crossed the link in `Cost.COPY` and `Cost.STALLS`."""
        return self.phase.link_bytes - self.stored_bytes


def _durations(rows: Rows) -> Integers:
    return np.asarray(rows["end_ns"] - rows["start_ns"], np.int64)


def _whole_chunks(lengths: Integers) -> npt.NDArray[np.bool_]:
    """Pick the lengths near that in which the median byte went. A few are far longer or shorter."""
    if not len(lengths):
        return np.zeros(0, bool)
    ordered = np.sort(lengths).astype(float)
    chunk = ordered[np.searchsorted(ordered.cumsum(), ordered.sum() / 2).clip(max=len(ordered) - 1)]
    return np.asarray((lengths > chunk / 2) & (lengths < chunk * 2))


def _stalls(times: Integers, lengths: Integers) -> Stalls:
    whole = _whole_chunks(lengths)
    if np.count_nonzero(whole) < _FEWEST_CHUNKS:
        return Stalls()
    # A short copy also waits for the DMA of a whole chunk, so it is allowed as long as one.
    chunk, per_byte = np.median(lengths[whole]), np.median(times[whole] / lengths[whole])
    expected = per_byte * np.maximum(lengths, chunk)
    late = times > STALL_FACTOR * expected
    lost_ns = int((times - expected)[late].sum())
    longest_ns = int(times[late].max(initial=0))
    return Stalls(lost_ns, int(late.sum()), len(times), int(per_byte * chunk), longest_ns)


def _staging_stalls(phase: Breakdown) -> Stalls:
    """A chunk's time is its copy and the wait for DMA before it."""
    lengths, copies = np.diff(phase.timeline[0]), phase.rows["kind"] == Kind.COPY
    after_a_copy = np.append(False, copies[:-1])[: len(copies)]
    times = lengths[1::2] + lengths[:-1:2] * after_a_copy
    return _stalls(times[copies], phase.copies["length"].astype(np.int64))


def call_names(rows: Rows, namer: Namer) -> list[str]:
    """Name any rows, ioctls or not, without decoding them."""
    return [
        name or (step_name(request) if kind == Kind.STEP else call_name(kind))
        for name, (kind, request) in zip(
            namer.names(rows).tolist(), rows[["kind", "request"]].tolist(), strict=True
        )
    ]


def _calls(phase: Breakdown, namer: Namer) -> tuple[dict[str, Calls], int]:
    """Return the calls that move no data, by name, and the time of those among the `rest`."""
    kind, own_ns = phase.rows["kind"], np.diff(phase.timeline[0])[1::2]
    maps = np.isin(kind, (Kind.MMAP, Kind.MUNMAP)) & ~phase.is_staging
    steps = (kind == Kind.STEP) & ~np.isin(phase.rows["request"], (Step.TRANSFER, Step.STORE))
    picked = (kind == Kind.IOCTL) | maps | steps
    found: dict[str, Calls] = {}
    for name, ns in zip(
        call_names(phase.rows[picked], namer), own_ns[picked].tolist(), strict=True
    ):
        total, longest, count = found.get(name, (0, 0, 0))
        found[name] = Calls(total + ns, max(longest, ns), count + 1)
    return found, int(own_ns[picked & (phase.timeline[1][1::2] == REST)].sum())


def _threads(chunks: Rows) -> tuple[int, int]:
    whole = chunks["ret"][_whole_chunks(chunks["length"].astype(np.int64))].clip(1)
    return (int(whole.min()), int(whole.max())) if len(whole) else (0, 0)


def costs_of(phase: Breakdown, namer: Namer, holds_lock: bool) -> Costs:
    """Weigh one process's phase. It `holds_lock` if it is a lock, or a toggle that had one."""
    parts, (edges, kinds) = phase.parts_ns, phase.timeline
    gaps = np.diff(edges)[::2] * (kinds[::2] == REST)
    transfers = phase.steps[phase.steps["request"] == Step.TRANSFER]
    stored_ns = parts["transfer"] if (transfers["flags"] & Flag.STORE).any() else 0
    stored_bytes = phase.direct.moved if stored_ns else 0
    transfers = transfers[:0] if stored_ns else transfers
    both = _staging_stalls(phase), _stalls(_durations(transfers), transfers["offset"].astype(int))
    flow_ns = parts["copy"] + parts["dma_wait"] + parts.get("transfer", 0) - stored_ns
    stalls_ns = min(flow_ns, both[0].lost_ns + both[1].lost_ns)
    calls, calls_in_rest_ns = _calls(phase, namer)
    kernel_ns = 0
    if holds_lock:  # the lock makes no call, so it is all that comes before the first
        kernel_ns, gaps[0] = int(gaps[0]), 0
    ns = {
        Cost.KERNEL: kernel_ns,
        Cost.FAULTS: parts["map"] + parts["unmap"],
        Cost.STALLS: stalls_ns,
        Cost.COPY: flow_ns - stalls_ns,
        Cost.STORE: parts.get("store", 0) + stored_ns,
        Cost.CALLS: sum(each.total_ns for each in calls.values()),
        Cost.REST: parts["rest"] - calls_in_rest_ns - kernel_ns,
    }
    is_mostly_direct = phase.direct.moved - stored_bytes > phase.copied_bytes
    threads = _threads(transfers if is_mostly_direct else phase.copies)
    return Costs(phase, ns, max(both), calls, threads, int(gaps.max()), stored_bytes)
