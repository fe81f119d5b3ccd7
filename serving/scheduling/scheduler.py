"""One machine's scheduler: it is told what happened, and says what to do next."""

from collections.abc import Iterable, Mapping, Sequence

from ckptscope.serving.config import Model
from ckptscope.serving.scheduling.planner import Limits, Planner, by_urgency
from ckptscope.serving.scheduling.state import Move, Outcome, Plan, Refusal, Tenant, Ticket, Tier
from ckptscope.text import size

_CRASHED = "crashed"
_BACK_OFF_S = (0.5, 60.0)
_STEADY_S = 60.0  # a server that lived this long is not in a crash loop
_WORTH_WAITING_S = 5.0  # of back-off; a request that would wait longer is turned away


def _back_off(count: int) -> float:
    return min(_BACK_OFF_S[0] * 2.0 ** min(count - 1, 16), _BACK_OFF_S[1])


class Scheduler:
    """Call `plan` after any other method, and again at the time that the plan names.

    `totals` has the size of each GPU. Without any, every model simply starts.
    """

    def __init__(self, models: Iterable[Model], totals: Sequence[int], limits: Limits) -> None:
        self.tenants = {model.name: Tenant(model, model.memory) for model in models}
        self.totals = list(totals)
        self.capacity = list(totals)  # without what other programs hold
        self.epochs = [0] * len(totals)  # each counts the moves that began or ended on its GPU
        self.limits = limits
        # These two are ordered sets, so that a round costs nothing for the models that are stopped.
        self.live: dict[Tenant, None] = {}
        self._wanted: dict[Tenant, None] = {}
        self._largest: int | None = None
        self._largest_image = 0
        self._pending = Plan()  # what was decided between rounds

    def preload(self, name: str) -> None:
        """Start the model without a request. If it is pinned or resident, it stays wanted."""
        tenant = self.tenants[name]
        tenant.preload = tenant.tier == Tier.STOPPED
        self._wanted[tenant] = None

    def adopt(self, name: str, gpus: tuple[int, ...], outcome: Outcome, now: float) -> None:
        """Take over a server that was there before this scheduler."""
        tenant = self.tenants[name]
        tenant.gpus, tenant.last_used, tenant.started_at = gpus, now, now
        self.live[tenant] = None
        self._settle(tenant, outcome)

    def arrive(self, name: str, ticket: Ticket, now: float) -> bool | Refusal:
        """Return True if the request may go to its server now, or False if a plan will say."""
        tenant = self.tenants[name]
        if not tenant.queue and self._has_place(tenant):
            tenant.in_flight += 1
            tenant.last_used = now
            return True
        if len(tenant.queue) >= self.limits.max_queue:
            return Refusal("busy", f"{len(tenant.queue)} requests already wait for {name}.")
        if tenant.tier == Tier.STOPPED and (left := tenant.not_before - now) > _WORTH_WAITING_S:
            return Refusal("unavailable", f"{tenant.error} The next try is in {left:.0f} s.", left)
        tenant.queue[ticket] = now
        self._wanted[tenant] = None
        return False

    def withdraw(self, name: str, ticket: Ticket) -> None:
        """Forget a request that was still waiting."""
        self.tenants[name].queue.pop(ticket, None)

    def leave(self, name: str, now: float) -> None:
        """Note the end of a request that was admitted."""
        tenant = self.tenants[name]
        tenant.in_flight -= 1
        tenant.last_used = now

    def finished(self, name: str, outcome: Outcome, now: float) -> None:
        """Note the end of the model's move, whether it went well or not."""
        tenant = self.tenants[name]
        move, tenant.move = tenant.move, None
        assert move
        crowded = any(self._is_beside(tenant, other) for other in self.live)
        self._count_move(tenant)
        self._settle(tenant, outcome)
        if move.source == move.target:
            if move.keep_copy:  # it is tried only once
                tenant.image = tenant.host or tenant.image_bytes
            elif tenant.host:
                tenant.not_before = now + _BACK_OFF_S[0]
        elif outcome.error is None:
            tenant.stumbles = 0
            if outcome.tier == Tier.RUNNING:
                self._arrived(tenant, move.source, now)
        elif move.source == Tier.STOPPED:
            tenant.error = outcome.error
            guessed = tenant.size is None and not tenant.failures
            if crowded and (outcome.no_room or guessed) and not tenant.alone:
                tenant.alone = True
            else:
                self._start_failed(tenant, outcome.error, now)
        elif outcome.tier > Tier.STOPPED:
            tenant.error = outcome.error
            tenant.alone = outcome.no_room and move.target == Tier.RUNNING
            tenant.stumbles += 1
            tenant.not_before = now + min(_back_off(tenant.stumbles), _WORTH_WAITING_S)
        if move.why == _CRASHED or (outcome.error and outcome.tier == Tier.STOPPED != move.source):
            tenant.failures = 1 if now - tenant.started_at > _STEADY_S else tenant.failures + 1
            tenant.not_before = now + _back_off(tenant.failures)
            tenant.error, tenant.revive = outcome.error or tenant.error, True
            self._wanted[tenant] = None

    def condemn(self, name: str, why: str, now: float) -> None:
        """Note that a server that is not moving has died or hangs.

        The next plan clears it away, and a later one starts it again, with back-off.
        """
        tenant = self.tenants[name]
        tenant.move = Move(name, tenant.tier, Tier.STOPPED, tenant.gpus, _CRASHED)
        tenant.error, tenant.moving_since = why, now
        self._pending.moves.append(tenant.move)

    def dismiss(self, name: str, now: float) -> None:
        """Stop a model that runs on another machine too, unless it is in use here."""
        tenant = self.tenants[name]
        if tenant in self.live and tenant.is_idle and not tenant.move:
            tenant.move = Move(name, tenant.tier, Tier.STOPPED, tenant.gpus, "it runs elsewhere")
            tenant.moving_since = now
            self._pending.moves.append(tenant.move)
            self._wanted.pop(tenant, None)

    def observe(self, free: Sequence[int], used: Mapping[str, int], epochs: Sequence[int]) -> None:
        """Take in a reading of each GPU's free bytes, and of the models that it could tell apart.

        `epochs` is a copy of that attribute from before the reading. A GPU on which something has
        moved since is passed over. What no model explains belongs to other programs.
        """
        for gpu, total in enumerate(self.totals):
            here = [tenant for tenant in self.live if gpu in tenant.gpus]
            if epochs[gpu] != self.epochs[gpu] or any(tenant.move for tenant in here):
                continue
            for tenant in here:
                if tenant.tier == Tier.RUNNING and used.get(tenant.name):
                    self._settle(tenant, Outcome(tenant.tier, size=used[tenant.name]))
            ours = sum(used.get(t.name, t.gpu_bytes(t.tier)) for t in here)
            self.capacity[gpu] = min(total, free[gpu] + ours)

    def plan(self, now: float) -> Plan:
        """Decide. The moves and admissions that it returns count as made."""
        plan = self._pending
        for tenant in list(self._wanted):
            if tenant.tier == tenant.heading == Tier.STOPPED and (why := self.misfit(tenant.name)):
                tenant.preload = tenant.revive = False
                self._refuse_all(tenant, Refusal("no_room", why, _BACK_OFF_S[1]))
                del self._wanted[tenant]
            elif not (tenant.queue or tenant.preload or tenant.revive or tenant.model.is_wanted):
                del self._wanted[tenant]
            elif tenant.last_used == tenant.arrived_at:  # nobody sends it off before it has served
                self._admit(tenant, plan, now)
        planner = Planner(self.live, self.capacity, self.limits, plan, now)
        for tenant in by_urgency(self._wanted):
            if tenant.tier < Tier.RUNNING and not tenant.move:
                may_evict = bool(tenant.queue) or tenant.preload or tenant.model.pin
                planner.bring_in(tenant, self._largest, may_evict)
        planner.tidy()
        for move in plan.moves:
            self.live[self.tenants[move.model]] = None
            self._count_move(self.tenants[move.model])
        for tenant in self._wanted:
            self._admit(tenant, plan, now)
        self._pending = Plan()
        return plan

    def misfit(self, name: str) -> str | None:
        """Why the model can never run on this machine, if that is so."""
        tenant = self.tenants[name]
        wish, count = tenant.model.gpus, tenant.model.gpu_count
        if not self.totals or not count:
            return None
        room = dict(enumerate(self.totals))
        for other in self.live:
            for gpu in other.gpus if other.model.pin and other.tier == Tier.RUNNING else ():
                room[gpu] -= other.size or 0
        usable = [gpu for gpu in room if isinstance(wish, int) or gpu in wish]
        if len(usable) < count:
            asked = f"{wish} GPUs" if isinstance(wish, int) else f"the GPUs {list(wish)}"
            return f"{name} needs {asked}, and this machine has {len(room)}."
        if (most := sorted(room[gpu] for gpu in usable)[-count]) < (tenant.size or 0):
            return (
                f"{name} needs {size(tenant.size or 0)} on a GPU, and at most "
                f"{size(max(most, 0))} can be freed for it. Pin fewer models, or make it smaller."
            )
        return None

    @staticmethod
    def _is_beside(tenant: Tenant, other: Tenant) -> bool:
        shares = other is not tenant and not set(tenant.gpus).isdisjoint(other.gpus)
        return shares and not other.model.pin and max(other.tier, other.heading) >= Tier.PARKED

    @staticmethod
    def _has_place(tenant: Tenant) -> bool:
        most = tenant.model.concurrency
        is_open = tenant.tier == tenant.heading == Tier.RUNNING and not tenant.draining
        return is_open and (most is None or tenant.in_flight < most)

    def _admit(self, tenant: Tenant, plan: Plan, now: float) -> None:
        while tenant.queue and self._has_place(tenant):
            plan.admitted.append(ticket := next(iter(tenant.queue)))
            del tenant.queue[ticket]
            tenant.in_flight += 1
            tenant.last_used = now

    def _count_move(self, tenant: Tenant) -> None:
        for gpu in tenant.gpus:
            self.epochs[gpu] += 1

    def _settle(self, tenant: Tenant, outcome: Outcome) -> None:
        tenant.tier = outcome.tier
        if outcome.size is not None and not (outcome.estimated and tenant.size):
            tenant.size = max(tenant.size or 0, outcome.size)
            if tenant.size and not outcome.estimated:
                self._largest = max(self._largest or 0, tenant.size)
        elif outcome.tier == Tier.RUNNING and tenant.size is None:
            tenant.size = tenant.claim
        # The direct path leaves zeros out, so its image may be a small part of the whole.
        tenant.image_guess = tenant.whole_bytes
        if tenant.model.can_park or outcome.estimated:
            likely = self._largest_image or self.limits.host_ram // 2
            tenant.image_guess = min(tenant.image_guess, likely)
        if outcome.context is not None:
            tenant.context = outcome.context
        if outcome.host is not None:
            tenant.host = outcome.host
            self._largest_image = max(self._largest_image, outcome.host)
        if outcome.tier in (Tier.HOST, Tier.PARKED):
            tenant.host = tenant.image = tenant.host or tenant.image_bytes
        elif outcome.tier <= Tier.STORE:
            tenant.host = 0
        if outcome.tier == Tier.STOPPED:
            tenant.gpus, tenant.stumbles, tenant.draining = (), 0, False
            self.live.pop(tenant, None)

    def _arrived(self, tenant: Tenant, source: Tier, now: float) -> None:
        if source == Tier.STOPPED:
            tenant.started_at = now
        # A first start says little about what a swap will cost, unless every swap is a start.
        if source > Tier.STOPPED or tenant.model.swap == "restart":
            tenant.swap_s = now - tenant.moving_since
        tenant.arrived_at = tenant.last_used = now
        tenant.alone = tenant.preload = tenant.revive = False
        tenant.error = None

    def _start_failed(self, tenant: Tenant, why: str, now: float) -> None:
        tenant.failures += 1
        tenant.alone = False
        tenant.not_before = now + _back_off(tenant.failures)
        tenant.revive, tenant.preload = tenant.revive or tenant.preload, False
        self._refuse_all(tenant, Refusal("unavailable", why, tenant.not_before - now))

    def _refuse_all(self, tenant: Tenant, refusal: Refusal) -> None:
        self._pending.refused += [(ticket, refusal) for ticket in tenant.queue]
        tenant.queue.clear()
        tenant.error = refusal.message
