"""The instances that wait for room on the GPUs, in the order in which they may come in."""

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Hashable

from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.state import Eviction

# A round looks past this many that must go on waiting, so a long line costs no more than a short.
_LOOK_AHEAD = 16

_Entry = tuple[tuple[float, ...], int, Instance]


def _urgency(instance: Instance) -> tuple[float, ...]:
    """Pinned ones first. Then by the age of their requests, which priority adds to."""
    since = instance.waiting_since - instance.pool.head_start
    return (
        not instance.is_pinned,
        Eviction.ANYBODY - instance.evicts,
        since,
        -instance.model.priority,
    )


class Line:
    """Those that ask for other GPUs, or for none, stand in lanes of their own."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, list[_Entry]] = {}
        self._entries: dict[Instance, tuple[Hashable, _Entry]] = {}
        self._order = itertools.count()

    def add(self, instance: Instance) -> None:
        """Put it in its place, which may have changed."""
        lane, urgency = instance.gpus or instance.model.gpus, _urgency(instance)
        if (known := self._entries.get(instance)) and (known[0], known[1][0]) == (lane, urgency):
            return
        self.discard(instance)
        entry = urgency, next(self._order), instance
        self._entries[instance] = lane, entry
        bisect.insort(self._lanes.setdefault(lane, []), entry)

    def discard(self, instance: Instance) -> None:
        if known := self._entries.pop(instance, None):
            lane, entry = known
            del self._lanes[lane][bisect.bisect_left(self._lanes[lane], entry[:2])]
            if not self._lanes[lane]:
                del self._lanes[lane]

    def serve(self, leaves: Callable[[Instance], bool]) -> None:
        """Offer the front of each lane to `leaves`, the most urgent first. Drop those it takes."""
        stayed: Counter[Hashable] = Counter()
        heads = [(entries[0], 0, lane) for lane, entries in self._lanes.items()]
        heapq.heapify(heads)
        gone = []
        while heads:
            (_, _, instance), at, lane = heapq.heappop(heads)
            if leaves(instance):
                gone.append(instance)
            else:
                stayed[lane] += 1
            if stayed[lane] < _LOOK_AHEAD and at + 1 < len(self._lanes[lane]):
                heapq.heappush(heads, (self._lanes[lane][at + 1], at + 1, lane))
        for instance in gone:
            self.discard(instance)
