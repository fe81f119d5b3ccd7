"""Read the calls of a recording that is still going on."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ckptscope.tracer.capture.meta import TracedProcess
from ckptscope.tracer.capture.records import Flag, Record, record_of
from ckptscope.tracer.segments import Offsets, Segment, segment_files

_BATCH = 500  # from one process at a time, so that the caller gets on with its other work


class Follower:
    """A call is given once it has returned, so the order is only roughly that of their starts."""

    def __init__(self, since_ns: int = 0) -> None:
        self.processes: list[TracedProcess] = []
        self._since_ns, self._until_ns = since_ns, 1 << 62
        self._segments: dict[Path, Segment] = {}
        self._waiting: dict[Path, Offsets] = {}

    def close(self) -> None:
        for segment in self._segments.values():
            segment.close()

    def _discover(self, folders: Sequence[Path]) -> None:
        for file in (file for folder in folders for file in segment_files(folder)):
            if file not in self._segments:
                with suppress(ValueError, OSError):  # it is still being made
                    self._segments[file] = segment = Segment(file)
                    self._waiting[file] = np.empty(0, np.int64)
                    self.processes.append(segment.process)

    def _take(self, file: Path, ended: bool) -> Iterator[Record]:
        segment, waiting = self._segments[file], self._waiting[file]
        new = segment.scan(growing=not ended, most=_BATCH)
        waiting = np.concatenate([waiting, new])
        ready = (segment.column("flags", waiting) & Flag.UNFINISHED == 0) | ended
        self._waiting[file] = waiting[~ready]
        if ready.any():
            for row, at in zip(segment.rows(waiting[ready]), waiting[ready].tolist(), strict=True):
                yield record_of(row, segment.paths.get(int(row["path"]), ""), segment.parts(at))

    def poll(self, folders: Sequence[Path], ended: bool = False) -> list[Record] | None:
        """Some of the new calls, or None if there are none. Once `ended`, unfinished ones too."""
        self._discover(folders)
        if ended:  # a child that outlives the program must not keep us here
            self._until_ns = min(self._until_ns, time.monotonic_ns())
        taken = (record for file in self._segments for record in self._take(file, ended))
        found = [record for record in taken if record.start_ns <= self._until_ns]
        wanted = [record for record in found if record.start_ns >= self._since_ns]
        return sorted(wanted, key=lambda record: record.start_ns) if found else None
