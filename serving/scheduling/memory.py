"""What is known of the GPUs' memory, and of how much of it each instance takes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptscope.serving.scheduling.census import Census
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.state import Outcome, Tier
from ckptscope.text import size

_PEAK_KEPT_S = 600.0  # a server that has given memory back may soon want it again


class Reading(NamedTuple):
    """The free bytes of each GPU, and the bytes of the instances that could be told apart."""

    free: Sequence[int]
    used: Mapping[Instance, int]


class Memory:
    """`totals` has the size of each GPU."""

    def __init__(self, census: Census, totals: Sequence[int]) -> None:
        self._census = census
        self.totals = list(totals)
        self.capacity = list(totals)  # without what other programs hold
        self.epochs = [0] * len(totals)  # each counts the moves that began or ended on its GPU
        self.largest: int | None = None  # of the servers that have just started
        self._largest_image = 0

    def count_move(self, instance: Instance) -> None:
        for gpu in instance.gpus:
            self.epochs[gpu] += 1

    def left_by_others(self, reading: Reading, gone: Instance | None = None) -> list[int]:
        """Return what the reading shows to be free or ours on each GPU, were `gone` not ours."""
        left = list(reading.free)
        for each in self._census.active.keys() | reading.used.keys():
            held = each.gpu_bytes(max(each.tier, each.heading))
            for gpu in () if each is gone else each.gpus:
                left[gpu] += reading.used.get(each, held)
        return [*map(min, left, self.totals)]

    def observe(self, reading: Reading, epochs: Sequence[int]) -> None:
        """Set the capacity of each GPU on which nothing has moved since it had those `epochs`."""
        stirred = {gpu for each in self._census.active if each.move for gpu in each.gpus}
        for gpu, left in enumerate(self.left_by_others(reading)):
            if gpu not in stirred and epochs[gpu] == self.epochs[gpu]:
                self.capacity[gpu] = left

    def settle(self, instance: Instance, outcome: Outcome, host_ram: int, now: float) -> None:
        """Put the instance in the outcome's tier, with the sizes that were measured."""
        self._note_size(instance, outcome, now)
        instance.tier = outcome.tier
        instance.draining &= outcome.tier == Tier.RUNNING
        instance.must_stop |= outcome.must_stop
        instance.pieces = outcome.pieces
        is_in_part = outcome.tier == Tier.PARKED and outcome.pieces and outcome.pieces.movable
        # The direct path leaves zeros out, so its image may be a small part of the whole.
        instance.image_guess = instance.whole_bytes
        if instance.model.can_park or outcome.estimated:
            instance.image_guess = min(instance.image_guess, self._largest_image or host_ram // 2)
        if outcome.context is not None:
            instance.context = outcome.context
        if outcome.host is not None:
            instance.host = outcome.host
            self._largest_image = max(self._largest_image, outcome.host)
        if is_in_part:
            instance.image = instance.image and max(instance.image, instance.host)
        elif outcome.tier in (Tier.HOST, Tier.PARKED):
            instance.host = instance.image = instance.host or instance.image_bytes
        elif outcome.tier <= Tier.STORE:
            instance.host = 0
        if outcome.tier == Tier.STOPPED:
            instance.gpus, instance.failed_moves, instance.measured = (), 0, None
            instance.must_stop = False
            instance.size = instance.pool.size
        self._census.file(instance)

    def misfit(self, instance: Instance) -> str | None:
        """Return why a stopped instance can never run on this machine, if that is so."""
        name, asked_for, count = instance.name, instance.model.gpus, instance.model.gpu_count
        if not self.totals or not count:
            return None
        room = dict(enumerate(self.totals))
        for other in self._census.active:
            for gpu in other.gpus if other.is_pinned and other.tier == Tier.RUNNING else ():
                room[gpu] -= other.size or 0
        usable = [gpu for gpu in room if isinstance(asked_for, int) or gpu in asked_for]
        if len(usable) < count:
            asked = (
                f"{asked_for} GPUs" if isinstance(asked_for, int) else f"the GPUs {list(asked_for)}"
            )
            return f"{name} needs {asked}, and this machine has {len(room)}."
        if (most := sorted(room[gpu] for gpu in usable)[-count]) < (instance.size or 0):
            return (
                f"{name} needs {size(instance.size or 0)} on a GPU, and at most "
                f"{size(max(most, 0))} can be freed for it. Pin fewer models, or make it smaller."
            )
        return None

    def _note_size(self, instance: Instance, outcome: Outcome, now: float) -> None:
        """What a process has grown to ends with it. The next is sized by how this one began."""
        pool, is_new = instance.pool, instance.tier == Tier.STOPPED
        if outcome.size is None or (outcome.estimated and instance.size):
            if outcome.tier == Tier.RUNNING and instance.size is None:
                instance.size = instance.reserved
            return
        instance.measured = outcome.size
        size = max(instance.model.memory or 0, outcome.size)
        if is_new and not outcome.size:  # it may load its model only for the first request
            size = max(size, instance.size or 0)
        if is_new or size >= (instance.size or 0) or now - instance.peak_at > _PEAK_KEPT_S:
            instance.size, instance.peak_at = size, now
        if (is_new or not pool.size) and not instance.retiring:
            pool.size = size
            if size and not outcome.estimated:
                self.largest = max(self.largest or 0, size)
