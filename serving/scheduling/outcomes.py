"""What the end of a move means for an instance's next try."""

from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.state import Move, Outcome, Refusal, Tier

CRASHED = "crashed"
LONGEST_PAUSE_S = 60.0
WORTH_WAITING_S = 5.0  # of back-off; a request that would wait longer is turned away
_SHORTEST_PAUSE_S = 0.5
_STEADY_S = 60.0  # a server that lived this long is not in a crash loop


def _back_off(count: int) -> float:
    return min(_SHORTEST_PAUSE_S * 2.0 ** min(count - 1, 16), LONGEST_PAUSE_S)


def is_beside(instance: Instance, other: Instance) -> bool:
    """Return whether the other holds memory on one of its GPUs, and could be sent away."""
    shares = other is not instance and not set(instance.gpus).isdisjoint(other.gpus)
    return shares and not other.is_pinned and max(other.tier, other.heading) >= Tier.PARKED


def judge(move: Move, outcome: Outcome, crowded: bool, guessed: bool, now: float) -> Refusal | None:
    """Note the outcome on the instance. If a start has failed, return what to tell its requests.

    `crowded` says that others were beside it, and `guessed` that its size was not known.
    """
    instance = move.instance
    if move.why == CRASHED or (outcome.error and outcome.tier == Tier.STOPPED != move.source):
        instance.failures = 1 if now - instance.started_at > _STEADY_S else instance.failures + 1
        instance.not_before = now + _back_off(instance.failures)
        instance.error, instance.revive = outcome.error or instance.error, True
    elif move.is_chore:
        if move.keep_copy:  # it is tried only once, until it has been used again
            instance.image = max(instance.image or 0, instance.host) or instance.image_bytes
            instance.copied_at = now
        elif instance.host:
            instance.not_before = now + _SHORTEST_PAUSE_S
    elif outcome.error is None:
        instance.failed_moves = 0
        if outcome.tier == Tier.RUNNING:
            _arrived(instance, move.source, now)
    elif move.source > Tier.STOPPED:
        instance.error = outcome.error
        instance.alone = outcome.no_room and move.target == Tier.RUNNING and not move.overlaps
        instance.failed_moves += 1
        instance.not_before = now + min(_back_off(instance.failed_moves), WORTH_WAITING_S)
    else:
        instance.error = outcome.error
        for_room = outcome.no_room or (guessed and not instance.failures)
        instance.alone = crowded and for_room and not instance.alone
        if not instance.alone:
            instance.failures += 1
            instance.not_before = now + _back_off(instance.failures)
            instance.revive, instance.preload = instance.revive or instance.preload, False
            return Refusal("unavailable", outcome.error, instance.not_before - now)
    return None


def _arrived(instance: Instance, source: Tier, now: float) -> None:
    if source == Tier.STOPPED:
        instance.started_at = now
        instance.pool.has_started |= not instance.retiring
    # A first start says little about what a swap will cost, unless every swap is a start.
    if source > Tier.STOPPED or not instance.can_swap:
        instance.swap_s = now - instance.moving_since
    instance.arrived_at = instance.last_used = now
    instance.alone = instance.preload = instance.revive = False
    instance.error = None
