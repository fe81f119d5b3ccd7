"""One round of decisions about the GPUs: who comes in, and who makes room.

Room is counted twice. `free` is what no instance holds even in mid-move, and nothing comes in
without it. `soon` is what will be free when the moves under way and the drains have ended, and
nobody is evicted for room that is already coming. Each instance in line takes its need from both,
so that those behind it cannot have the same bytes.
"""

from collections.abc import Sequence

from ckptscope.serving.scheduling.census import Census
from ckptscope.serving.scheduling.descent import Descent, below
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.state import Eviction, Limits, Tier

_TURN_PER_SWAP = 4  # so two models that are always busy spend at most a fifth of the time swapping
_TURN_S = (0.5, 30.0)
_LINGER_PER_SWAP = 0.1
_LINGER_S = (0.05, 0.5)


def _within(bounds: tuple[float, float], value: float) -> float:
    return min(max(value, bounds[0]), bounds[1])


class Planner:
    """Gives its orders through `descent`. `capacity` is what other programs leave of each GPU."""

    def __init__(
        self, census: Census, capacity: Sequence[int], limits: Limits, descent: Descent
    ) -> None:
        self._census, self._capacity, self._limits = census, capacity, limits
        self._descent = descent
        self._free = [amount - limits.headroom for amount in capacity]
        self._soon = list(self._free)
        self._pinned = [0] * len(capacity)
        self._on: list[list[Instance]] = [[] for _ in capacity]
        self.was_draining = [each for each in census.active if each.draining]
        self._counted: dict[Instance, Tier] = {}  # victims, with the tier that `soon` has them in
        self._closed: set[int] = set()  # GPUs on which somebody waits for others' turns to end
        for instance in census.active:
            instance.draining = False
            soon = instance.gpu_bytes(instance.heading)
            held = max(soon, instance.gpu_bytes(instance.tier))
            for gpu in instance.gpus:
                self._on[gpu].append(instance)
                self._free[gpu] -= held
                self._soon[gpu] -= soon
                self._pinned[gpu] += soon if instance.is_pinned else 0

    def bring_in(self, instance: Instance, guess: int | None) -> bool:
        """Move it to its GPUs if there is room, and otherwise see to it that there will be.

        `guess` stands in for a size that is not known yet. With None it is given all that there is.
        Return False if pinned models and other programs leave too little, whoever is evicted.
        """
        gpus = instance.gpus if instance.tier else self._choose_gpus(instance, guess)
        if (claim := self._claim(instance, gpus, guess)) is None:
            return False
        need = claim - instance.gpu_bytes(instance.tier)
        neighbours = (other for gpu in gpus for other in self._on[gpu])
        if instance.size is None and any(n.size is None and n.move for n in neighbours):
            return True  # two that were never measured could not be told apart, nor both be safe
        fits = need <= 0 or all(self._free[gpu] >= need for gpu in gpus)
        is_open, is_urgent = self._closed.isdisjoint(gpus), instance.evicts == Eviction.ANYBODY
        if not ((fits and is_urgent) or (is_open and (fits or instance.evicts))):
            return True
        self._descent.in_line.add(instance)
        if fits:
            self._let_in(instance, gpus, claim)
        elif not self._make_room(instance, gpus, need):
            if is_urgent:
                self._closed.update(gpus)
            else:
                self._descent.in_line.remove(instance)
            return True
        for gpu in gpus:
            self._free[gpu] -= need
            self._soon[gpu] -= need
        return True

    def _let_in(self, instance: Instance, gpus: tuple[int, ...], claim: int) -> None:
        instance.gpus, instance.claim = gpus, claim
        is_asked = not instance.is_idle or instance.evicts == Eviction.IDLE
        why = "request" if is_asked else "restart" if instance.revive else "preload"
        self._descent.order(instance, Tier.RUNNING, why)
        for gpu in () if instance in self._census.active else gpus:
            self._on[gpu].append(instance)

    def _choose_gpus(self, instance: Instance, guess: int | None) -> tuple[int, ...]:
        """The emptiest GPUs on which it fits as things are, or else those in least demand."""
        if not self._capacity:
            return ()
        if not isinstance(wish := instance.model.gpus, int):
            return wish
        replicas = {gpu for each in instance.pool.instances.values() for gpu in each.gpus}

        def badness(gpu: int) -> tuple[float, ...]:
            if (claim := self._claim(instance, (gpu,), guess)) is None:
                return (3,)
            if claim <= self._soon[gpu]:
                return 0, gpu in replicas, claim > self._free[gpu], -self._soon[gpu]
            here = self._on[gpu]
            draining = any(other in self.was_draining for other in here)
            priority = max((other.model.priority for other in here), default=0)
            used = max((other.last_used for other in here), default=0)
            crowd = gpu in replicas, priority, self._census.tied[gpu], used
            return 1 + (gpu in self._closed), not draining, *crowd

        return tuple(sorted(sorted(range(len(self._capacity)), key=badness)[:wish]))

    def _claim(self, instance: Instance, gpus: Sequence[int], guess: int | None) -> int | None:
        """The bytes to set aside on each GPU, or None while no eviction could find that many."""
        if not gpus:
            return 0
        own = instance.gpu_bytes(instance.tier) if instance.is_pinned else 0
        most = min(self._capacity[gpu] - self._pinned[gpu] + own for gpu in gpus)
        if (instance.size or 1) > most and instance.size != 0:
            return None
        size = guess if instance.size is None else instance.size
        # One that fills a card leaves less than the headroom, and still has to be served.
        whole = max(0, most - self._limits.headroom)
        return whole if instance.alone or size is None else min(size, whole)

    def _may_leave(self, other: Instance, comer: Instance) -> bool:
        """Whether a running instance has had its turn, or has no more use for it."""
        turn = self._limits.turn
        if turn is None:
            turn = _within(_TURN_S, _TURN_PER_SWAP * other.swap_s)
        moment = other.arrived_at + turn
        if (lead := other.pool.head_start - comer.pool.head_start) > 0:
            moment = max(moment, comer.waiting_since + lead)
        if comer.evicts == Eviction.IDLE:
            moment = other.last_used + turn
        elif other.is_idle:  # a client that has just had an answer often asks again at once
            linger = _within(_LINGER_S, _LINGER_PER_SWAP * other.swap_s)
            moment = min(moment, other.last_used + linger)
        return self._descent.is_due(max(moment, other.not_before))

    def _make_room(self, comer: Instance, gpus: Sequence[int], need: int) -> bool:
        """Evict for `need` more bytes on each GPU, or do nothing and return False."""
        counted, soon = dict(self._counted), list(self._soon)
        for gpu in gpus:
            if (victims := self._victims(comer, gpu, need - soon[gpu], counted)) is None:
                return False
            for victim, tier in victims.items():
                gain = victim.gpu_bytes(counted.get(victim, victim.heading))
                for its_gpu in victim.gpus:
                    soon[its_gpu] += gain - victim.gpu_bytes(tier)
                counted[victim] = tier
        self._counted, self._soon = counted, soon
        for victim in counted:
            victim.draining = victim.tier == Tier.RUNNING
            if not victim.move and (not victim.in_flight or victim.tier == Tier.PARKED):
                self._descent.step_down(victim, f"room for {comer.name}")
        return True

    def _candidates(
        self, comer: Instance, gpu: int, short: int, counted: dict[Instance, Tier]
    ) -> tuple[list[Instance], list[Instance]]:
        """The parked and the running instances that may be sent away now."""
        parked, running = [], []
        for other in self._on[gpu]:
            tier = counted.get(other, other.heading)
            if other.is_pinned or other in self._descent.in_line or not other.gpu_bytes(tier):
                continue
            if tier == Tier.PARKED:
                if self._descent.is_due(other.not_before):
                    parked.append(other)
            elif other.tier == Tier.RUNNING and (
                comer.evicts == Eviction.ANYBODY or self._yields_to_replica(other, comer)
            ):
                running.append(other)
        # If those of lower priority hold enough, their turns are waited for.
        short -= sum(other.context for other in parked)
        running.sort(key=lambda other: other.model.priority)
        highest = running[0].model.priority if running else 0
        for other in running:
            highest = other.model.priority if short > 0 else highest
            short -= other.gpu_bytes(Tier.RUNNING)
        low = (other for other in running if other.model.priority <= highest)
        return parked, [other for other in low if self._may_leave(other, comer)]

    @staticmethod
    def _yields_to_replica(other: Instance, comer: Instance) -> bool:
        is_lower = other.model.priority <= comer.model.priority
        return other.is_idle and is_lower and other.pool is not comer.pool

    def _victims(
        self, comer: Instance, gpu: int, short: int, counted: dict[Instance, Tier]
    ) -> dict[Instance, Tier] | None:
        """Who must go how far down to free `short` bytes: contexts first, then the least used."""
        if short <= 0:
            return {}
        parked, running = self._candidates(comer, gpu, short, counted)

        def worth(other: Instance) -> tuple[float, ...]:
            is_only = sum(each.is_running for each in other.pool.instances.values()) < 2
            busy = bool(other.in_flight), other not in self.was_draining
            return other.model.priority, *busy, is_only, other.last_used

        chosen, spare = [], sum(other.context for other in parked) - short
        for other in sorted(running, key=lambda other: (worth(other), other.name)):
            if spare < 0:
                chosen.append(other)
                spare += other.gpu_bytes(Tier.RUNNING)
        if spare < 0:
            return None
        victims = {}
        for other in reversed(chosen):
            if (size := other.gpu_bytes(Tier.RUNNING)) <= spare:  # the later ones are enough
                spare -= size
                continue
            victims[other] = tier = min(below(other), Tier.PARKED)
            short -= size - other.gpu_bytes(tier)
        parked.sort(key=lambda other: (other.asked, other.model.priority, other.last_used))
        for other in (*parked, *(v for v, tier in victims.items() if tier == Tier.PARKED)):
            if short > 0:
                victims[other] = Tier.HOST
                short -= other.context
        return victims
