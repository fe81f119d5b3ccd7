"""One round of decisions: who comes in, who makes room, and who has been idle for too long.

Room is counted twice. `free` is what no model holds even in mid-move, and nothing comes in
without it. `soon` is what will be free when the moves under way and the drains have ended, and
nobody is evicted for room that is already coming. Each model in line takes its need from both, so
that those behind it cannot have the same bytes.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ckptscope.serving.scheduling.state import Move, Plan, Tenant, Tier

_TURN_PER_SWAP = 4  # so two models that are always busy spend at most a fifth of the time swapping
_TURN_S = (0.5, 30.0)
_LINGER_PER_SWAP = 0.1
_LINGER_S = (0.05, 0.5)
_COPY_AHEAD_AFTER_S = 0.5
_SPARE_HOST_RAM = 0.25  # the largest share of the budget that is kept free for coming swaps


@dataclass(frozen=True)
class Limits:
    """What one machine's scheduler must keep to."""

    headroom: int  # left free on each GPU, for the driver to work in
    host_ram: int
    has_store: bool = False
    turn: float | None = None
    max_queue: int = 1024


def _within(bounds: tuple[float, float], value: float) -> float:
    return min(max(value, bounds[0]), bounds[1])


class Planner:
    """Adds moves to `plan` and marks them on the tenants. `live` are those with a process."""

    def __init__(
        self,
        live: Collection[Tenant],
        capacity: Sequence[int],
        limits: Limits,
        plan: Plan,
        now: float,
    ) -> None:
        self._live, self._capacity, self._limits = live, capacity, limits
        self._plan, self._now = plan, now
        self._free = [amount - limits.headroom for amount in capacity]
        self._soon = list(self._free)
        self._pinned = [0] * len(capacity)
        self._on: list[list[Tenant]] = [[] for _ in capacity]
        self._host_held = self._host_soon = 0
        self._was_draining = {tenant for tenant in live if tenant.draining}
        self._counted: dict[Tenant, Tier] = {}  # victims, with the tier that `soon` has them in
        self._in_line: set[Tenant] = set()
        self._closed: set[int] = set()  # GPUs on which somebody waits for others' turns to end
        for tenant in live:
            tenant.draining = False
            host_soon = tenant.host_bytes_soon
            self._host_soon += host_soon
            self._host_held += max(tenant.host, host_soon)
            soon = tenant.gpu_bytes(tenant.heading)
            held = max(soon, tenant.gpu_bytes(tenant.tier))
            for gpu in tenant.gpus:
                self._on[gpu].append(tenant)
                self._free[gpu] -= held
                self._soon[gpu] -= soon
                self._pinned[gpu] += soon if tenant.model.pin else 0

    def bring_in(self, tenant: Tenant, guess: int | None, may_evict: bool) -> None:
        """Move the tenant to its GPUs if there is room, and otherwise see to it that there will be.

        `guess` stands in for a size that is not known yet. With None it is given all that there is.
        """
        if not self._is_due(tenant.not_before):
            return
        gpus = tenant.gpus if tenant.tier > Tier.STOPPED else self._choose_gpus(tenant, guess)
        if (claim := self._claim(tenant, gpus, guess)) is None:
            return
        need = claim - tenant.gpu_bytes(tenant.tier)
        neighbours = (other for gpu in gpus for other in self._on[gpu])
        if tenant.size is None and any(n.size is None and n.move for n in neighbours):
            return  # two that were never measured could not be told apart, nor both be safe
        fits = need <= 0 or all(self._free[gpu] >= need for gpu in gpus)
        is_open = self._closed.isdisjoint(gpus)
        if not ((fits or is_open) if may_evict else (fits and is_open)):
            return
        self._in_line.add(tenant)
        if fits:
            tenant.gpus, tenant.claim = gpus, claim
            why = "request" if tenant.queue else "restart" if tenant.revive else "preload"
            self._order(tenant, Tier.RUNNING, why)
            for gpu in gpus if tenant.tier == Tier.STOPPED else ():
                self._on[gpu].append(tenant)
        elif not self._make_room(tenant, gpus, need):
            self._closed.update(gpus)
            return
        for gpu in gpus:
            self._free[gpu] -= need
            self._soon[gpu] -= need

    def tidy(self) -> None:
        """Send down those that have been idle too long, and keep host RAM within its budget."""
        for tenant in self._live:
            if not (tenant.move or tenant.draining) and tenant.is_idle:
                self._retire(tenant)
        self._free_host_ram(0, None)
        self._store_ahead()

    def _is_due(self, moment: float) -> bool:
        if moment > self._now:
            self._plan.wake_by(moment)
        return moment <= self._now

    def _order(self, tenant: Tenant, target: Tier, why: str, keep_copy: bool = False) -> None:
        before = tenant.host_bytes_soon
        tenant.move = Move(tenant.name, tenant.tier, target, tenant.gpus, why, keep_copy)
        tenant.moving_since = self._now
        self._plan.moves.append(tenant.move)
        growth = tenant.host_bytes_soon - before
        self._host_soon += growth
        self._host_held += max(growth, 0)

    def _choose_gpus(self, tenant: Tenant, guess: int | None) -> tuple[int, ...]:
        """The emptiest GPUs on which it fits as things are, or else those in least demand."""
        if not self._capacity:
            return ()
        if not isinstance(tenant.model.gpus, int):
            return tenant.model.gpus

        def badness(gpu: int) -> tuple[float, ...]:
            if (claim := self._claim(tenant, (gpu,), guess)) is None:
                return (3,)
            if claim <= self._soon[gpu]:
                return 0, claim > self._free[gpu], -self._soon[gpu]
            draining = any(other in self._was_draining for other in self._on[gpu])
            used = max((other.last_used for other in self._on[gpu]), default=0)
            return 1 + (gpu in self._closed), not draining, len(self._on[gpu]), used

        return tuple(sorted(sorted(range(len(self._capacity)), key=badness)[: tenant.model.gpus]))

    def _claim(self, tenant: Tenant, gpus: Sequence[int], guess: int | None) -> int | None:
        """The bytes to set aside on each GPU, or None while no eviction could find that many."""
        if not gpus:
            return 0
        own = tenant.gpu_bytes(tenant.tier) if tenant.model.pin else 0
        most = min(self._capacity[gpu] - self._pinned[gpu] + own for gpu in gpus)
        if (tenant.size or 1) > most and tenant.size != 0:
            return None
        size = guess if tenant.size is None else tenant.size
        # One that fills a card leaves less than the headroom, and still has to be served.
        whole = max(0, most - self._limits.headroom)
        return whole if tenant.alone or size is None else min(size, whole)

    def _may_leave(self, tenant: Tenant) -> bool:
        """Whether a running model has had its turn, or has no more use for it."""
        turn = self._limits.turn
        if turn is None:
            turn = _within(_TURN_S, _TURN_PER_SWAP * tenant.swap_s)
        moment = tenant.arrived_at + turn
        if tenant.is_idle:  # a client that has just had an answer often asks again at once
            linger = _within(_LINGER_S, _LINGER_PER_SWAP * tenant.swap_s)
            moment = min(moment, tenant.last_used + linger)
        return self._is_due(max(moment, tenant.not_before))

    def _make_room(self, tenant: Tenant, gpus: Sequence[int], need: int) -> bool:
        """Evict for `need` more bytes on each GPU, or do nothing and return False."""
        counted, soon = dict(self._counted), list(self._soon)
        for gpu in gpus:
            if (victims := self._victims(gpu, need - soon[gpu], counted)) is None:
                return False
            for victim, tier in victims.items():
                gain = victim.gpu_bytes(counted.get(victim, victim.heading))
                for its_gpu in victim.gpus:
                    soon[its_gpu] += gain - victim.gpu_bytes(tier)
                counted[victim] = tier
        self._counted, self._soon = counted, soon
        for victim in counted:
            victim.draining = victim.tier == Tier.RUNNING
            if not victim.move and not victim.in_flight:
                self._step_down(victim, f"room for {tenant.name}")
        return True

    def _victims(
        self, gpu: int, short: int, counted: dict[Tenant, Tier]
    ) -> dict[Tenant, Tier] | None:
        """Who must go how far down to free `short` bytes: contexts first, then the least used."""
        if short <= 0:
            return {}
        parked, running = [], []
        for other in self._on[gpu]:
            tier = counted.get(other, other.heading)
            if other.model.pin or other in self._in_line or not other.gpu_bytes(tier):
                continue
            if tier == Tier.PARKED:
                if self._is_due(other.not_before):
                    parked.append(other)
            elif other.tier == Tier.RUNNING and self._may_leave(other):
                running.append(other)
        running.sort(
            key=lambda t: (bool(t.in_flight), t not in self._was_draining, t.last_used, t.name)
        )
        chosen, spare = [], sum(other.context for other in parked) - short
        for other in running:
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
            victims[other] = tier = min(self._below(other), Tier.PARKED)
            short -= size - other.gpu_bytes(tier)
        parked.sort(key=lambda other: (bool(other.queue), other.last_used))
        for other in (*parked, *(v for v, tier in victims.items() if tier == Tier.PARKED)):
            if short > 0:
                victims[other] = Tier.HOST
                short -= other.context
        return victims

    def _floor(self, tenant: Tenant) -> Tier:
        """Where it goes when host RAM has no room for it."""
        stores = self._limits.has_store and not tenant.model.snapshot
        return Tier.STORE if stores and not tenant.stumbles else Tier.STOPPED

    def _below(self, tenant: Tenant) -> Tier:
        """The next tier down. Parking comes first even on the way to host RAM, since it frees
        nearly all the room at once, and the rest overlaps the next model's way in."""
        if tenant.model.swap == "restart" or tenant.stumbles > 2:
            return Tier.STOPPED
        return Tier.PARKED if tenant.tier == Tier.RUNNING and tenant.model.can_park else Tier.HOST

    def _step_down(self, tenant: Tenant, why: str) -> None:
        target = self._below(tenant)
        if target == Tier.STOPPED or self._has_host_room(tenant):
            self._order(tenant, target, why)
        elif self._host_soon + tenant.image_bytes - tenant.host > self._limits.host_ram:
            self._order(tenant, self._floor(tenant), f"{why}; host RAM is full")

    def _has_host_room(self, tenant: Tenant) -> bool:
        """Whether its image fits in host RAM now. If not, others are sent to make room for it."""
        if (more := tenant.image_bytes - tenant.host) <= 0:
            return True
        self._free_host_ram(more, tenant)
        return self._host_held + more <= self._limits.host_ram

    def _free_host_ram(self, more: int, tenant: Tenant | None) -> None:
        """Drop running models' kept copies, which cost least to lose, then the coldest images."""
        if (excess := self._host_soon + more - self._limits.host_ram) <= 0:
            return
        holders = [
            other
            for other in self._live
            if other.host
            and other is not tenant
            and not (other.move or other.draining or other in self._in_line)
            and (other.tier == Tier.RUNNING or not other.queue)
            and self._is_due(other.not_before)
        ]
        if tenant and sum(other.host for other in holders) < excess:
            return
        for other in sorted(holders, key=lambda t: (t.tier != Tier.RUNNING, t.last_used)):
            if self._host_soon + more > self._limits.host_ram:
                target = Tier.RUNNING if other.tier == Tier.RUNNING else self._floor(other)
                self._order(other, target, "host RAM is full")

    def _store_ahead(self) -> None:
        """Store cold images before running models need their RAM, since a disk takes seconds."""
        if not self._limits.has_store:
            return
        running = (t for t in self._live if t.heading == Tier.RUNNING and not t.model.pin)
        swapped = (t for t in running if t.model.swap != "restart")
        needed = sum(max(0, t.image_bytes - t.host_bytes_soon) for t in swapped)
        most = self._limits.host_ram - min(needed, _SPARE_HOST_RAM * self._limits.host_ram)
        if self._host_soon <= most:
            return
        cold = (t for t in self._live if t.tier in (Tier.HOST, Tier.PARKED) and t.is_idle)
        for tenant in sorted(cold, key=lambda t: t.last_used):
            is_free = not tenant.move and self._floor(tenant) == Tier.STORE
            if self._host_soon > most and is_free and tenant not in self._in_line:
                self._order(tenant, Tier.STORE, "host RAM is nearly full")

    def _retire(self, tenant: Tenant) -> None:
        model, since = tenant.model, tenant.last_used
        if not self._is_due(tenant.not_before):
            return
        may_rest = not model.is_wanted
        if may_rest and self._is_due(since + model.stop_after):
            self._order(tenant, Tier.STOPPED, "idle")
        elif may_rest and tenant.tier >= Tier.PARKED and self._is_due(since + model.ttl):
            self._step_down(tenant, "idle")
        elif tenant.tier == Tier.PARKED and not model.park:
            self._step_down(tenant, "not to stay parked")
        elif self._wants_copy(tenant) and self._is_due(since + _COPY_AHEAD_AFTER_S):
            self._order(tenant, Tier.RUNNING, "copy ahead", keep_copy=True)

    def _wants_copy(self, tenant: Tenant) -> bool:
        """Whether to copy a new model's memory to the host now, so that its first swap is quick."""
        return (
            tenant.tier == Tier.RUNNING
            and tenant.image is None
            and tenant.model.can_park
            and tenant.model.keep
            and not tenant.model.pin
            and 0 < tenant.whole_bytes <= self._limits.host_ram - self._host_held
        )


def by_urgency(tenants: Iterable[Tenant]) -> list[Tenant]:
    """Pinned models first, then the others by their oldest request, then those without one."""
    return sorted(tenants, key=lambda t: (not t.model.pin, next(iter(t.queue.values()), math.inf)))
