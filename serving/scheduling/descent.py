"""How instances go down from the GPU in one round, and how host RAM is kept within its budget."""

import itertools
import math
from collections.abc import Collection
from typing import Any

from ckptscope.serving.scheduling.census import Census
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.state import Limits, Plan, Tier

_COPY_AHEAD_AFTER_S = 0.5
_COPY_AGAIN_AFTER_S = 5.0  # longer, since a swap that is asked for meanwhile has to wait
_SPARE_HOST_RAM = 0.25  # the largest share of the budget that is kept free for coming swaps


def _coldness(instance: Instance) -> tuple[float, ...]:
    return instance.model.priority, instance.last_used


def below(instance: Instance) -> Tier:
    """Return the next tier down. Parking comes first even on the way to host RAM, since it frees
    nearly all the room at once, and the rest overlaps the next model's way in."""
    if not instance.can_swap or instance.failed_moves > 2:
        return Tier.STOPPED
    return Tier.PARKED if instance.tier == Tier.RUNNING and instance.model.can_park else Tier.HOST


class Descent:
    """Adds moves to `plan`. Those `in_line` are on their way up, and are left alone."""

    def __init__(self, census: Census, limits: Limits, plan: Plan, now: float) -> None:
        self._census, self._limits, self._plan, self._now = census, limits, plan, now
        self.in_line: set[Instance] = set()
        self._held = self._soon = census.resting_bytes
        for instance in census.active:
            soon = instance.host_bytes_soon
            self._soon += soon
            self._held += max(instance.host, soon)

    def is_due(self, moment: float) -> bool:
        """Return whether the moment has come. If not, there will be a round when it has."""
        if moment > self._now:
            self._plan.wake_by(moment)
        return moment <= self._now

    def order(self, instance: Instance, target: Tier, why: str, **how: Any) -> None:
        before = instance.host_bytes_soon
        self._plan.moves.append(instance.order(target, why, self._now, **how))
        growth = instance.host_bytes_soon - before
        self._soon += growth
        self._held += max(growth, 0)

    def step_down(self, instance: Instance, why: str, holds: int | None = None) -> None:
        """Send it one tier down, or park it until it `holds` no more than that. Neither happens
        while host RAM is being cleared for it."""
        target = below(instance) if holds is None else Tier.PARKED
        more = instance.image_bytes_holding(holds) - instance.host
        if target == Tier.STOPPED or self._has_room(instance, more):
            self.order(instance, target, why, holds=holds)
        elif self._soon + more > self._limits.host_ram:
            self.order(instance, self._floor(instance), f"{why}; host RAM is full")

    def note_awaited(self, gpus: Collection[int]) -> None:
        """Tell this round's parks on those GPUs that a newcomer comes in beside them."""
        for number, move in enumerate(self._plan.moves):
            if move.target == Tier.PARKED and not {*gpus}.isdisjoint(move.gpus):
                self._plan.moves[number] = move.instance.move = move._replace(is_awaited=True)

    def rest(self, instance: Instance) -> float:
        """Send it down if it has been idle for long enough. Return when to look at it again."""
        model, since = instance.model, instance.last_used
        if instance.move or instance.draining or not instance.tier or not instance.is_idle:
            return math.inf
        if instance.not_before > self._now:
            return instance.not_before
        may_rest = not instance.is_kept and instance not in self.in_line
        stop_at = since + model.stop_after if may_rest else math.inf
        leave_at = since + model.ttl if may_rest and instance.tier >= Tier.PARKED else math.inf
        wait_s = _COPY_AHEAD_AFTER_S if instance.image is None else _COPY_AGAIN_AFTER_S
        copy_at = since + wait_s if self._wants_copy(instance) else math.inf
        if stop_at <= self._now:
            self.order(instance, Tier.STOPPED, "idle")
        elif leave_at <= self._now:
            self.step_down(instance, "idle")
        elif instance.spare:
            self.step_down(instance, "fewer replicas are enough")
        elif instance.tier == Tier.PARKED and not model.park:
            self.step_down(instance, "not to stay parked")
        elif copy_at <= self._now:
            self.order(instance, Tier.RUNNING, "copy ahead", keep_copy=True)
        else:
            return min(stop_at, leave_at, copy_at)
        return math.inf

    def keep_budget(self) -> None:
        """Free host RAM that is over the budget, and some more if there is a store."""
        self._free(0, None)
        self._store_ahead()

    def _holders(self) -> list[Instance]:
        everybody = itertools.chain(self._census.active, self._census.resting)
        return [
            each
            for each in everybody
            if each.host and not (each.move or each.draining or each in self.in_line)
        ]

    def _floor(self, instance: Instance) -> Tier:
        """Where it goes when host RAM has no room for it."""
        stores = self._limits.has_store and not instance.model.snapshot
        return Tier.STORE if stores and not instance.failed_moves else Tier.STOPPED

    def _has_room(self, instance: Instance, more: int) -> bool:
        """Whether `more` bytes of its image fit in host RAM now. If not, others make room."""
        if more <= 0:
            return True
        self._free(more, instance)
        return self._held + more <= self._limits.host_ram

    def _free(self, more: int, instance: Instance | None) -> None:
        """Drop running models' kept copies, which cost least to lose, then the coldest images."""
        if (excess := self._soon + more - self._limits.host_ram) <= 0:
            return
        holders = [
            other
            for other in self._holders()
            if other is not instance
            and (other.tier == Tier.RUNNING or other.is_idle)
            and self.is_due(other.not_before)
        ]
        if instance and sum(other.host for other in holders) < excess:
            return
        for other in sorted(holders, key=lambda each: (each.tier != Tier.RUNNING, _coldness(each))):
            if self._soon + more > self._limits.host_ram:
                target = Tier.RUNNING if other.tier == Tier.RUNNING else self._floor(other)
                self.order(other, target, "host RAM is full")

    def _store_ahead(self) -> None:
        """Store cold images before running models need their RAM, since a disk takes seconds."""
        if not self._limits.has_store:
            return
        running = (each for each in self._census.active if each.heading == Tier.RUNNING)
        swapped = (each for each in running if each.can_swap and not each.is_pinned)
        needed = sum(max(0, each.image_bytes - each.host_bytes_soon) for each in swapped)
        most = self._limits.host_ram - min(needed, _SPARE_HOST_RAM * self._limits.host_ram)
        if self._soon <= most:
            return
        cold = (each for each in self._holders() if each.tier < Tier.RUNNING and each.is_idle)
        for instance in sorted(cold, key=_coldness):
            if self._soon > most and self._floor(instance) == Tier.STORE:
                self.order(instance, Tier.STORE, "host RAM is nearly full")

    def _wants_copy(self, instance: Instance) -> bool:
        """Whether to copy its memory to the host now, so that a swap has little to write: that of
        a new server, or one that has been used, and whose last park had to write."""
        is_stale = instance.pieces and instance.pieces.were_written and instance.host
        return (
            instance.tier == Tier.RUNNING
            and (
                instance.image is None or bool(is_stale and instance.last_used > instance.copied_at)
            )
            and instance.can_swap
            and instance.model.can_park
            and instance.model.keep
            and not instance.is_pinned
            and 0 < instance.whole_bytes <= self._limits.host_ram - self._held + instance.host
        )
