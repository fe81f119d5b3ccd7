"""How far down each of the instances that must make room has to go."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptscope.serving.scheduling.descent import below
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.state import Tier


class Goal(NamedTuple):
    """A tier, and what an instance holds there on each of its GPUs."""

    tier: Tier
    holds: int

    def part_of(self, instance: Instance) -> int | None:
        """Return what its next move is to leave it, or None for a whole step down."""
        has_pieces = instance.is_divisible and instance.gpu_bytes(instance.tier) > instance.context
        return max(self.holds, instance.context) if has_pieces else None


def goal_of(instance: Instance) -> Goal:
    """Return where it is going anyway."""
    return Goal(instance.heading, instance.gpu_bytes_soon)


def _without_cache(instance: Instance) -> int:
    dead = instance.pieces.dead if instance.pieces else 0
    held = instance.measured if instance.tier == Tier.RUNNING else None
    held = held or instance.gpu_bytes(instance.tier)
    return max(held - dead, instance.context) if dead else instance.gpu_bytes(instance.tier)


def shed(
    short: int,
    parked: Mapping[Instance, Goal],
    leaving: Sequence[Instance],
    idle: Sequence[Instance],
) -> dict[Instance, Goal]:
    """Free `short` bytes of the `parked` ones and of the running ones that are `leaving`.

    Caches that are dropped go first, also those of running ones that are `idle`. Then come the
    other pieces of whoever was used least, and only then contexts.
    """
    goals: dict[Instance, Goal] = {}

    def holds(instance: Instance) -> int:
        return goals.get(instance, parked.get(instance, goal_of(instance))).holds

    def lower(instance: Instance, goal: Goal) -> None:
        nonlocal short
        short -= holds(instance) - goal.holds
        goals[instance] = goal

    def take_pieces(instance: Instance, least: int) -> None:
        if instance.is_divisible and short > 0 and holds(instance) > least:
            lower(instance, Goal(Tier.PARKED, max(least, holds(instance) - short)))

    for instance in (each for each in leaving if not each.is_divisible):
        tier = min(below(instance), Tier.PARKED)
        lower(instance, Goal(tier, instance.gpu_bytes(tier)))
    coldest = sorted(parked, key=lambda each: (each.asked, each.model.priority, each.last_used))
    for instance in (*coldest, *leaving, *idle):
        take_pieces(instance, _without_cache(instance))
    for instance in (*coldest, *leaving):
        take_pieces(instance, instance.context)
    for instance in (*coldest, *reversed(leaving)):
        if short > 0 and holds(instance):
            lower(instance, Goal(Tier.HOST, 0))
    return goals
