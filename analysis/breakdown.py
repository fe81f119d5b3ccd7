"""Where the time of each phase went."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt

from ckptscope.analysis.calls import phases_of
from ckptscope.decoders.phases import Phase
from ckptscope.decoders.timeline import Timeline
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Flag, Kind, Rows, join_rows

PARTS = ("map", "copy", "dma_wait", "unmap", "ioctls", "rest")
MAP, COPY, DMA_WAIT, UNMAP, IOCTLS, REST = range(len(PARTS))
MOVING = ("checkpoint", "restore")  # the phases that move data

_STAGING_FLAGS = 0x8022  # private, anonymous, populate: for captures that the shim did not mark
Integers = npt.NDArray[np.int64]


@dataclass
class Breakdown:
    """A phase, and the calls of its service thread."""

    phase: Phase
    rows: Rows
    is_staging: npt.NDArray[np.bool_]
    ioctl_count: int  # of every thread

    @cached_property
    def timeline(self) -> tuple[Integers, Integers]:
        """Edges in time, and the part that lies between each edge and the next.

        The driver makes no call while it waits for DMA, so that is the time between two copies
        with no other call in between. It includes the driver's own work for each chunk.
        """
        phase, kind = self.phase, self.rows["kind"]
        calls = np.full(len(kind), REST)
        calls[kind == Kind.IOCTL] = IOCTLS
        calls[kind == Kind.COPY] = COPY
        calls[self.is_staging & (kind == Kind.MMAP)] = MAP
        calls[self.is_staging & (kind == Kind.MUNMAP)] = UNMAP
        parts = np.full(2 * len(kind) + 1, REST)
        parts[1::2] = calls
        parts[2:-1:2][(calls[:-1] == COPY) & (calls[1:] == COPY)] = DMA_WAIT
        spans = np.column_stack([self.rows["start_ns"], self.rows["end_ns"]]).astype(np.int64)
        edges = np.concatenate([[phase.start_ns], spans.ravel(), [phase.end_ns]])
        return np.maximum.accumulate(edges.clip(phase.start_ns, phase.end_ns)), parts

    @cached_property
    def parts_ns(self) -> dict[str, int]:
        """They add up to the phase's duration."""
        edges, parts = self.timeline
        lengths = np.diff(edges)
        return {name: int(lengths[parts == index].sum()) for index, name in enumerate(PARTS)}

    @cached_property
    def copies(self) -> Rows:
        copies: Rows = self.rows[self.rows["kind"] == Kind.COPY]
        return copies

    @property
    def copied_bytes(self) -> int:
        return int(self.copies["length"].sum())

    @property
    def accelerated_bytes(self) -> int:
        return int(self.copies["length"][self.copies["flags"] & Flag.ACCELERATED != 0].sum())

    @property
    def staging_bytes(self) -> int:
        return int(self.rows["length"][self.is_staging].max(initial=0))

    @property
    def mode(self) -> str:
        """What was done, whatever was asked for: stock, fast, or fast with a kept buffer."""
        flags = int(np.bitwise_or.reduce(self.rows["flags"], initial=0))
        return "kept" if flags & Flag.REUSED else "fast" if flags & Flag.ACCELERATED else "stock"


def _staging_rows(rows: Rows, live: set[tuple[int, int, int]]) -> npt.NDArray[np.bool_]:
    """`live` carries the buffers from a checkpoint to its restore."""
    found: npt.NDArray[np.bool_] = rows["flags"] & Flag.STAGING != 0
    maps = (rows["kind"] == Kind.MMAP) & (rows["map_flags"] == _STAGING_FLAGS) & (rows["ret"] > 0)
    live.update(rows[maps][["pid", "ret", "length"]].tolist())
    for index in np.flatnonzero(rows["kind"] == Kind.MUNMAP):
        found[index] |= rows[["pid", "addr", "length"]][index].item() in live
    found |= maps
    return found


def breakdowns(capture: CaptureFile) -> list[Breakdown]:
    """Every phase in order. Only the calls inside phases are ever held in memory."""
    phases = phases_of(capture)
    timeline = Timeline(phases)
    rows = join_rows(block[timeline.indices(block) >= 0] for block in capture.row_blocks())
    rows = rows[rows["kind"] != Kind.PHASE]
    indices = timeline.indices(rows)
    order = np.argsort(indices, kind="stable")
    bounds = np.searchsorted(indices[order], np.arange(len(phases) + 1))
    found = []
    live: set[tuple[int, int, int]] = set()
    for index, phase in enumerate(phases):
        inside = rows[order[bounds[index] : bounds[index + 1]]]
        ioctls = int(np.count_nonzero(inside["kind"] == Kind.IOCTL))
        if phase.tid:  # a client's timing does not say which thread served it
            inside = inside[inside["tid"] == phase.tid]
        found.append(Breakdown(phase, inside, _staging_rows(inside, live), ioctls))
    return found
