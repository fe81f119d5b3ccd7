"""One phase of a whole job, made of that phase in each of its ranks."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ckptscope.analysis.breakdown import Breakdown, DirectBytes, Integers
from ckptscope.decoders.phases import Phase
from ckptscope.tracer.capture.records import join_rows


class Joint(Breakdown):
    """It lasts for as long as any rank is in the phase, and its sizes are the ranks' sums.

    Where ranks overlap, the time goes to the parts of the one that the job is waiting for: that
    which finishes last.
    """

    def __init__(self, ranks: Sequence[Breakdown]) -> None:
        self.ranks = ranks
        self._awaited: list[tuple[Breakdown, int]] = []  # each from its start until that time
        until_ns = 1 << 62
        for rank in sorted(ranks, key=lambda rank: -rank.phase.end_ns):
            if rank.phase.start_ns < until_ns:
                self._awaited.insert(0, (rank, min(until_ns, rank.phase.end_ns)))
                until_ns = rank.phase.start_ns
        duration_ns = sum(end_ns - rank.phase.start_ns for rank, end_ns in self._awaited)
        worst = max(ranks, key=lambda rank: rank.phase.result != 0).phase
        rows = join_rows(rank.rows for rank in ranks)
        order = np.argsort(rows["start_ns"], kind="stable")
        super().__init__(
            Phase(worst.name, 0, 0, until_ns, until_ns + duration_ns, worst.result, worst.state),
            rows[order],
            np.concatenate([rank.is_staging for rank in ranks])[order],
            sum(rank.ioctl_count for rank in ranks),
        )

    def awaited_ns(self, pid: int) -> int:
        """Return for how long the job was waiting for that rank."""
        return sum(end - r.phase.start_ns for r, end in self._awaited if r.phase.pid == pid)

    @cached_property
    def timeline(self) -> tuple[Integers, Integers]:
        lengths = [np.diff(rank.timeline[0].clip(max=end_ns)) for rank, end_ns in self._awaited]
        parts = np.concatenate([rank.timeline[1] for rank, _ in self._awaited])
        return np.cumsum(np.concatenate([[self.phase.start_ns], *lengths])), parts

    @property
    def staging_bytes(self) -> int:
        return sum(rank.staging_bytes for rank in self.ranks)

    @property
    def direct(self) -> DirectBytes:
        return DirectBytes(*map(sum, zip(*(rank.direct for rank in self.ranks), strict=True)))
