"""Where the time of each phase went."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ckptscope.analysis.outline import ALL_MODES, Outline, mode_codes
from ckptscope.decoders.phases import Phase
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Flag, Kind, Rows, Step, join_rows

PARTS = ("map", "copy", "dma_wait", "unmap", "ioctls", "rest")
MAP, COPY, DMA_WAIT, UNMAP, IOCTLS, REST = range(len(PARTS))
# A phase has these too if the direct path worked in it.
DIRECT_PARTS = {
    "digest": (Step.DIGEST, Step.VERIFY),
    "transfer": (Step.TRANSFER,),
    "remap": (Step.UNMAP, Step.MAP, Step.UNSHARE, Step.EXPORT, Step.IMPORT),
}
_STEP_PARTS = {**DIRECT_PARTS, "store": (Step.STORE,)}  # a store works on either path
ALL_PARTS = (*PARTS, *_STEP_PARTS)
MOVING = ("checkpoint", "restore")  # the phases that move data

_STAGING_FLAGS = 0x8022  # private, anonymous, populate: for captures that the shim did not mark
Integers = npt.NDArray[np.int64]


class DirectBytes(NamedTuple):
    """What the direct path dealt with in a phase."""

    total: int  # of GPU memory
    moved: int  # over the link
    zeros: int
    unchanged: int  # since the kept copy was made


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
        with no other call in between. It includes the driver's own work for each chunk. Calls
        within a step of the direct path count as that step.
        """
        phase, kind = self.phase, self.rows["kind"]
        calls = np.full(len(kind), REST)
        calls[kind == Kind.IOCTL] = IOCTLS
        calls[kind == Kind.COPY] = COPY
        calls[self.is_staging & (kind == Kind.MMAP)] = MAP
        calls[self.is_staging & (kind == Kind.MUNMAP)] = UNMAP
        for part, steps in _STEP_PARTS.items():
            is_part = (kind == Kind.STEP) & np.isin(self.rows["request"], steps)
            calls[is_part] = ALL_PARTS.index(part)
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
        names = [*PARTS]
        if len(self.steps):
            names += DIRECT_PARTS
        if (self.rows["flags"] & Flag.STORE).any():
            names.append("store")
        return {name: int(lengths[parts == ALL_PARTS.index(name)].sum()) for name in names}

    @cached_property
    def steps(self) -> Rows:
        """Those of the direct path."""
        is_step = self.rows["kind"] == Kind.STEP
        steps: Rows = self.rows[is_step & (self.rows["request"] != Step.STORE)]
        return steps

    @property
    def transfer_ns(self) -> int:
        """The time for which the direct path was transferring, in any rank of a job."""
        transfers = self.steps[self.steps["request"] == Step.TRANSFER]
        starts, ends = (transfers[edge].astype(np.int64) for edge in ("start_ns", "end_ns"))
        reached = np.maximum.accumulate(np.append(0, ends))
        return int((reached[1:] - np.maximum(starts, reached[:-1])).sum())

    @property
    def direct(self) -> DirectBytes:
        done = self.steps[self.steps["ret"] >= 0]
        total = int(done["length"][np.isin(done["request"], (Step.UNMAP, Step.MAP))].sum())
        transfers = done[done["request"] == Step.TRANSFER]
        skipped = max(0, total - int(transfers["length"].sum()))
        coming_back = Step.MAP in done["request"]  # then only zeros are skipped
        zeros = skipped if coming_back else min(skipped, int(done["addr"].sum()))
        return DirectBytes(total, int(transfers["offset"].sum()), zeros, skipped - zeros)

    @property
    def data_bytes(self) -> int:
        """Return what left the GPU or came back, by either path, whether or not it had to move.

        Where the copies were not recorded, the staging buffer's size stands in for them.
        """
        return (self.copied_bytes or self.staging_bytes) + self.direct.total

    @property
    def link_bytes(self) -> int:
        """Return what crossed the link."""
        return (self.copied_bytes or self.staging_bytes) + self.direct.moved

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
        """Return what was done, whatever was asked for."""
        return ALL_MODES[mode_codes(self.rows).max(initial=0)]


def _staging_rows(rows: Rows, live: set[tuple[int, int, int]]) -> npt.NDArray[np.bool_]:
    """`live` carries the buffers from a checkpoint to its restore."""
    found: npt.NDArray[np.bool_] = rows["flags"] & Flag.STAGING != 0
    maps = (rows["kind"] == Kind.MMAP) & (rows["map_flags"] == _STAGING_FLAGS) & (rows["ret"] > 0)
    live.update(rows[maps][["pid", "ret", "length"]].tolist())
    for index in np.flatnonzero(rows["kind"] == Kind.MUNMAP):
        found[index] |= rows[["pid", "addr", "length"]][index].item() in live
    found |= maps
    return found


def breakdowns(capture: CaptureFile, outline: Outline | None = None) -> list[Breakdown]:
    """Return every phase in order. Only the calls inside phases are ever held in memory."""
    outline = outline or Outline(capture)
    phases, timeline = outline.phases, outline.timeline
    pieces: list[list[Rows]] = [[] for _ in phases]
    for block in capture.row_blocks():
        indices = np.where(block["kind"] == Kind.PHASE, -1, timeline.indices(block))
        for index in np.unique(indices[indices >= 0]).tolist():
            pieces[index].append(block[indices == index])
    found = []
    live: set[tuple[int, int, int]] = set()
    for index, phase in enumerate(phases):
        inside = join_rows(pieces[index])
        pieces[index].clear()
        ioctls = int(np.count_nonzero(inside["kind"] == Kind.IOCTL))
        if phase.tid:  # a client's timing does not say which thread served it
            inside = inside[inside["tid"] == phase.tid]
        found.append(Breakdown(phase, inside, _staging_rows(inside, live), ioctls))
    return found
