"""A model on one machine: its queue, how many replicas that calls for, and which gets a request."""

import math
from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

from ckptscope.serving.config import Model
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.state import Eviction, Share, Ticket, Tier

T = TypeVar("T")

_REQUESTS_PER_REPLICA = 8  # for a model without `concurrency`
_CALM_S = 10.0
_CONVERSATIONS_KEPT = 4096


def whole_share(model: Model) -> Share:
    """Return the share of a machine that runs all of the model's replicas."""
    return Share(max(model.replicas.min, int(model.pin or model.resident)), model.replicas.max)


def requests_per_replica(model: Model) -> int:
    """Return how many open requests call for one replica."""
    return model.concurrency or _REQUESTS_PER_REPLICA


def calm_s(model: Model) -> float:
    """Return how long fewer replicas must have been enough before one is let go."""
    return min(_CALM_S, model.ttl)


class Conversations(Generic[T]):
    """Where the most recent conversations were last served."""

    def __init__(self) -> None:
        self._places: OrderedDict[str, T] = OrderedDict()

    def place(self, conversation: str | None) -> T | None:
        return self._places.get(conversation) if conversation else None

    def note(self, conversation: str | None, place: T) -> None:
        if conversation:
            self._places[conversation] = place
            self._places.move_to_end(conversation)
            if len(self._places) > _CONVERSATIONS_KEPT:
                self._places.popitem(last=False)


class Waiting(NamedTuple):
    since: float
    conversation: str | None


class Pool:
    """`instances` are by their numbers, and are made as they are needed."""

    def __init__(self, model: Model, share: Share) -> None:
        self.model, self.share = model, share
        self.instances: dict[int, Instance] = {}
        self.retiring: dict[Instance, None] = {}
        self.queue: OrderedDict[Ticket, Waiting] = OrderedDict()
        self.size = model.memory  # of a server that has just started
        self.head_start = 0.0  # that its priority gives it over the lowest, in seconds
        self.unloaded = False  # by an operator, so that not even a pinned one comes back unasked
        self.has_started = False
        self.alarm_at = math.inf
        self._crowded_at = -math.inf  # when it last needed all of its running replicas
        self._conversations = Conversations[int]()

    @property
    def least(self) -> int:
        return 0 if self.unloaded else self.share.least

    @property
    def oldest(self) -> float:
        """When the first of the waiting requests came."""
        return next(iter(self.queue.values())).since if self.queue else math.inf

    @property
    def error(self) -> str | None:
        return next((each.error for each in self.instances.values() if each.error), None)

    @property
    def is_down(self) -> bool:
        """Whether no replica has a process or is about to."""
        return not any(each.heading for each in self.instances.values())

    def instance(self, number: int) -> Instance:
        if number not in self.instances:
            self.instances[number] = Instance(self, self.model, number, self.size)
        return self.instances[number]

    def admit(self, conversation: str | None, now: float) -> Instance | None:
        """Count a request to the replica that should take it, if any has a place."""
        if not (free := [each for each in self.instances.values() if each.has_place]):
            return None
        chosen = free[0]
        if self.share.most > 1:
            chosen = min(free, key=lambda each: (each.spare, each.in_flight, each.last_used))
            known = self._conversations.place(conversation)
            bearable = chosen.in_flight + requests_per_replica(self.model)
            for each in free:
                if each.number == known and not each.spare and each.in_flight < bearable:
                    chosen = each
            self._conversations.note(conversation, chosen.number)
        chosen.in_flight += 1
        chosen.last_used = now
        if self.share.most > 1:
            self.mark_spare(now)
        return chosen

    def mark_spare(self, now: float) -> float:
        """Mark the last running replica if it has long been one too many. Say when it may be."""
        running = [each for each in self.instances.values() if each.is_running]
        for each in self.instances.values():
            each.spare = False
        if len(running) <= max(self.least, self._needed(), 1):
            self._crowded_at = now
            return math.inf
        last = max(running, key=lambda each: each.number)
        moment = max(self._crowded_at, last.arrived_at) + calm_s(self.model)
        last.spare = moment <= now
        return math.inf if last.spare else moment

    def wanted(self) -> list[Instance]:
        """Return the replicas that should come to the GPU, each marked with whom it may evict."""
        needed = self._needed()
        for number in range(max(needed, self.least)):
            self.instance(number)
        warmest = sorted(self.instances.values(), key=lambda each: (-each.heading, each.number))
        found = []
        for rank, each in enumerate(warmest):
            each.asked = rank < needed and bool(self.queue)
            if each.tier == Tier.RUNNING or each.move:
                continue
            if each.tier == Tier.STOPPED:
                each.size = self.size
            is_stuck = each.in_flight and each.tier > Tier.STOPPED  # somebody else suspended it
            if each.is_pinned or is_stuck or (rank == 0 and (each.asked or each.preload)):
                each.evicts = Eviction.ANYBODY
            elif rank < needed:
                each.evicts = Eviction.IDLE
            elif each.is_kept or each.preload or (each.revive and rank == 0):
                each.evicts = Eviction.NOBODY
            else:
                continue
            if each.tier > Tier.STOPPED or self._may_start(rank):
                found.append(each)
        return found

    def _needed(self) -> int:
        load = len(self.queue) + sum(each.in_flight for each in self.instances.values())
        count = math.ceil(load / requests_per_replica(self.model))
        return min(max(count, self.share.wanted), self.share.most)

    def _may_start(self, rank: int) -> bool:
        """The first replica goes ahead alone: it shows whether the command works, and makes the
        snapshot. And what a stop command ends, such as a container, may have only one name."""
        takes_its_place = self.retiring and self.model.stop_cmd
        return (rank == 0 or self.has_started) and not takes_its_place
