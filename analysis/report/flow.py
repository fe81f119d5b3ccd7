"""The flow rate: the bytes that crossed the link, over the time in which they did."""

import numpy as np
import numpy.typing as npt

from ckptscope.analysis.breakdown import Breakdown
from ckptscope.analysis.joint import Joint
from ckptscope.tracer.capture.records import Rows, Step


def flow(phase: Breakdown) -> tuple[Rows, npt.NDArray[np.float64]]:
    """Return the rows of the path that moved most, in order of their ends, and their bytes."""
    direct = phase.direct.moved > phase.copied_bytes
    rows = phase.steps[phase.steps["request"] == Step.TRANSFER] if direct else phase.copies
    rows = rows[np.argsort(rows["end_ns"], kind="stable")]
    return rows, rows["offset" if direct else "length"].astype(np.float64)


def flow_rate(phase: Breakdown) -> float:
    """Return bytes a second while data flows, waits for DMA included. A job's ranks add up."""
    if isinstance(phase, Joint):  # its parts follow only the rank that it waits for
        rows, lengths = flow(phase)
        flowing_ns = int(rows["end_ns"].max(initial=0)) - int(rows["start_ns"].min(initial=1 << 62))
        return float(lengths.sum()) * 1e9 / max(flowing_ns, 1)
    flowing_ns = sum(phase.parts_ns.get(part, 0) for part in ("copy", "dma_wait", "transfer"))
    return (phase.copied_bytes + phase.direct.moved) * 1e9 / max(flowing_ns, 1)
