"""One round of decisions about the GPUs: who comes in, and who makes room.

Room is counted twice. `free` is what no instance holds even in mid-move, and nothing comes in
without it. `soon` is what will be free when the moves under way and the drains have ended, and
nobody is evicted for room that is already coming. Each instance in line takes its need from both,
so that those behind it cannot have the same bytes. The one exception to `free` is a parked instance
that has its GPUs to itself but for parks: it takes their pieces as they come free.
"""

from collections.abc import Sequence

from ckptscope.serving.scheduling.census import Census
from ckptscope.serving.scheduling.descent import Descent
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.shedding import Goal, goal_of, shed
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
        self._counted: dict[Instance, Goal] = {}  # victims, as `soon` has them
        self._closed: set[int] = set()  # GPUs on which somebody waits for others' turns to end
        for instance in census.active:
            instance.draining = False
            soon = instance.gpu_bytes_soon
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
        if (reserved := self._reservation(instance, gpus, guess)) is None:
            return False
        need = reserved - instance.gpu_bytes(instance.tier)
        neighbours = (other for gpu in gpus for other in self._on[gpu])
        if instance.size is None and any(n.size is None and n.move for n in neighbours):
            return True  # two that were never measured could not be told apart, nor both be safe
        fits = need <= 0 or all(self._free[gpu] >= need for gpu in gpus)
        is_open, is_urgent = self._closed.isdisjoint(gpus), instance.evicts == Eviction.ANYBODY
        if not ((fits and is_urgent) or (is_open and (fits or instance.evicts))):
            return True
        self._descent.in_line.add(instance)
        if fits:
            self._let_in(instance, gpus, reserved)
        elif not self._make_room(instance, gpus, need):
            if is_urgent:
                self._closed.update(gpus)
            else:
                self._descent.in_line.remove(instance)
            return True
        elif self._may_overlap(instance, reserved):
            self._let_in(instance, gpus, reserved, overlaps=True)
            self._descent.note_awaited(gpus)
        for gpu in gpus:
            self._free[gpu] -= need
            self._soon[gpu] -= need
        return True

    def _may_overlap(self, comer: Instance, reserved: int) -> bool:
        """Whether the parks under way make its room. For a moment it then takes every free byte,
        so nobody else on its GPUs may be running, coming in, or in a phase of the driver's."""
        if comer.tier != Tier.PARKED or not comer.pieces or comer.failed_moves:
            return False
        for gpu in comer.gpus:
            others = [other for other in self._on[gpu] if other is not comer]
            room = self._capacity[gpu] - self._limits.headroom
            if any(o.heading != Tier.PARKED or o in self._descent.in_line for o in others):
                return False
            if any(other.move and not other.pieces for other in others):
                return False  # what it will keep is not known yet
            if room - sum(other.gpu_bytes_soon for other in others) < reserved:
                return False
        return True

    def _let_in(
        self, instance: Instance, gpus: tuple[int, ...], reserved: int, overlaps: bool = False
    ) -> None:
        instance.gpus, instance.reserved = gpus, reserved
        is_asked = not instance.is_idle or instance.evicts == Eviction.IDLE
        why = "request" if is_asked else "restart" if instance.revive else "preload"
        self._descent.order(instance, Tier.RUNNING, why, overlaps=overlaps)
        for gpu in () if instance in self._census.active else gpus:
            self._on[gpu].append(instance)

    def _choose_gpus(self, instance: Instance, guess: int | None) -> tuple[int, ...]:
        """The emptiest GPUs on which it fits as things are, or else those in least demand."""
        if not self._capacity:
            return ()
        if not isinstance(asked_for := instance.model.gpus, int):
            return asked_for
        if asked_for >= len(self._capacity):
            return tuple(range(len(self._capacity)))
        replicas = {gpu for each in instance.pool.instances.values() for gpu in each.gpus}

        def badness(gpu: int) -> tuple[float, ...]:
            if (reserved := self._reservation(instance, (gpu,), guess)) is None:
                return (3,)
            if reserved <= self._soon[gpu]:
                return 0, gpu in replicas, reserved > self._free[gpu], -self._soon[gpu]
            here = self._on[gpu]
            draining = any(other in self.was_draining for other in here)
            priority = max((other.model.priority for other in here), default=0)
            used = max((other.last_used for other in here), default=0)
            crowd = gpu in replicas, priority, self._census.tied[gpu], used
            return 1 + (gpu in self._closed), not draining, *crowd

        return tuple(sorted(sorted(range(len(self._capacity)), key=badness)[:asked_for]))

    def _reservation(
        self, instance: Instance, gpus: Sequence[int], guess: int | None
    ) -> int | None:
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
            for victim, goal in victims.items():
                for its_gpu in victim.gpus:
                    soon[its_gpu] += counted.get(victim, goal_of(victim)).holds - goal.holds
                counted[victim] = goal
        self._counted, self._soon = counted, soon
        for victim, goal in counted.items():
            victim.draining = victim.tier == Tier.RUNNING
            if not victim.move and (not victim.in_flight or victim.tier == Tier.PARKED):
                self._descent.step_down(victim, f"room for {comer.name}", goal.part_of(victim))
        return True

    def _candidates(
        self, comer: Instance, gpu: int, short: int, counted: dict[Instance, Goal]
    ) -> tuple[dict[Instance, Goal], list[Instance]]:
        """The parked and the running instances that may be sent away now."""
        parked, running = {}, []
        for other in self._on[gpu]:
            goal = counted.get(other, goal_of(other))
            if other.is_pinned or other in self._descent.in_line or not goal.holds:
                continue
            if goal.tier == Tier.PARKED:
                if self._descent.is_due(other.not_before):
                    parked[other] = goal
            elif other.tier == Tier.RUNNING and (
                comer.evicts == Eviction.ANYBODY or self._yields_to_replica(other, comer)
            ):
                running.append(other)
        # If those of lower priority hold enough, their turns are waited for.
        short -= sum(goal.holds for goal in parked.values())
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
        self, comer: Instance, gpu: int, short: int, counted: dict[Instance, Goal]
    ) -> dict[Instance, Goal] | None:
        """Who must go how far down to free `short` bytes. Running instances are sent away, the
        least used first, only for what the parked ones cannot give."""
        if short <= 0:
            return {}
        parked, running = self._candidates(comer, gpu, short, counted)

        def worth(other: Instance) -> tuple[float, ...]:
            is_only = sum(each.is_running for each in other.pool.instances.values()) < 2
            busy = bool(other.in_flight), other not in self.was_draining
            return other.model.priority, *busy, is_only, other.last_used

        running.sort(key=lambda other: (worth(other), other.name))
        chosen, spare = [], sum(goal.holds for goal in parked.values()) - short
        for other in running:
            if spare < 0:
                chosen.append(other)
                spare += other.gpu_bytes(Tier.RUNNING)
        if spare < 0:
            return None
        for other in reversed(list(chosen)):
            if (size := other.gpu_bytes(Tier.RUNNING)) <= spare:  # the later ones are enough
                spare -= size
                chosen.remove(other)
        idle = [other for other in running if other.is_idle and other not in chosen]
        return shed(short, parked, chosen, idle)
