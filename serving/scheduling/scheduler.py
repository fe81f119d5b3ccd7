"""One machine's scheduler: it is told what happened, and says what to do next.

A round looks at the instances that hold GPU memory or move, at the front of the line, and at the
models of which there is news. So it costs the same however many others there are.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence

from ckptscope.serving.config import Model
from ckptscope.serving.scheduling import outcomes
from ckptscope.serving.scheduling.census import Census
from ckptscope.serving.scheduling.descent import Descent
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.line import Line
from ckptscope.serving.scheduling.memory import Memory, Reading
from ckptscope.serving.scheduling.planner import Planner
from ckptscope.serving.scheduling.pool import Pool, Waiting, whole_share
from ckptscope.serving.scheduling.state import Limits, Outcome, Plan, Refusal, Share, Ticket, Tier

ON_DEMAND = Share(0, 1)


class Scheduler:
    """Call `plan` after any other method, and again at the time that the plan names.

    `totals` has the size of each GPU. Without any, every model simply starts. In a `cluster`, a
    model gets one replica on demand until `assign` says otherwise.
    """

    def __init__(
        self, models: Iterable[Model], totals: Sequence[int], limits: Limits, cluster: bool = False
    ) -> None:
        self.pools: dict[str, Pool] = {}
        self.census = Census()
        self.memory = Memory(self.census, totals)
        self._cluster = cluster
        self._line = Line()
        self._touched: dict[Pool, None] = {}  # those of which there is news
        self._unfit: dict[Pool, None] = {}  # those that wait for pinned models or other programs
        self._alarms: list[tuple[float, int, Pool]] = []
        self._order = itertools.count()
        self._pending = Plan()  # what was decided between rounds
        self.configure(models, limits)

    def configure(self, models: Iterable[Model], limits: Limits) -> None:
        """Take on these settings. The servers of models that have changed or gone are retired."""
        self.limits, before, self.pools = limits, self.pools, {}
        for model in models:
            pool = self.pools[model.name] = before.pop(model.name, Pool(model, ON_DEMAND))
            if pool.model is not model:
                self._change(pool, model)
            if not self._cluster:
                self._reshare(pool, whole_share(model))
        for name, pool in before.items():
            pool.share = Share(0, 0)
            self._refuse_all(pool, Refusal("model_not_found", f"{name} has just been removed.", 0))
            self._retire(pool, "it was removed")
        levels = sorted({pool.model.priority for pool in self.pools.values()})
        ranks = {priority: rank for rank, priority in enumerate(levels)}
        for pool in self.pools.values():
            pool.head_start = ranks[pool.model.priority] * limits.head_start
            pool.unloaded = False
            if pool.instances or pool.queue:
                self._touched[pool] = None

    def assign(self, name: str, share: Share) -> None:
        """Say how many of the model's replicas belong here."""
        self._reshare(pool := self._touch(name), share)
        pool.unloaded = False

    def preload(self, name: str) -> None:
        """Start the model without a request, with as many replicas as it keeps."""
        pool = self._touch(name)
        pool.unloaded = False
        for number in range(pool.least or int(pool.is_down)):
            pool.instance(number).preload = pool.instance(number).tier == Tier.STOPPED

    def forgive(self, name: str) -> None:
        """Let a model that keeps failing be tried again at once."""
        for instance in self._touch(name).instances.values():
            instance.not_before = -math.inf

    def unload(self, name: str, why: str = "it was unloaded") -> list[Instance]:
        """Stop the model's servers once they are idle, and return them. A request restarts it."""
        pool = self.pools[name]
        pool.unloaded = True
        self._retire(pool, why)
        return list(pool.retiring)

    def adopt(
        self, model: Model, gpus: tuple[int, ...], outcome: Outcome, now: float, is_current: bool
    ) -> Instance:
        """Take over a server from before this scheduler. One that is of no use is retired.

        If the outcome is a stop, the server is still starting, and the next plan has that move.
        """
        pool = self.pools.get(model.name) or Pool(model, Share(0, 0))
        number = next(n for n in itertools.count() if not pool.instance(n).heading)
        instance = pool.instances[number]
        instance.gpus, instance.last_used, instance.started_at = gpus, now, now
        if self._cluster and is_current and number < model.replicas.max:
            pool.share = pool.share._replace(most=max(pool.share.most, number + 1))
        if not is_current or number >= pool.share.most:
            self._retire_one(instance, "its settings have changed")
        if outcome.tier:
            pool.has_started |= is_current
            self.memory.settle(instance, outcome, self.limits.host_ram, now)
        else:
            free = min((self.memory.capacity[gpu] for gpu in gpus), default=0)
            instance.reserved = instance.size or self.memory.largest or free
            self._order_now(instance, Tier.RUNNING, "adopted", now)
        self._touched[pool] = None
        return instance

    def arrive(
        self, name: str, ticket: Ticket, now: float, conversation: str | None = None
    ) -> Instance | Refusal | None:
        """Return the instance that the request may go to now, or None if a plan will say."""
        pool = self._touch(name)
        pool.unloaded = False
        if not pool.queue and (instance := pool.admit(conversation, now)):
            return instance
        if len(pool.queue) >= self.limits.max_queue:
            return Refusal("busy", f"{len(pool.queue)} requests already wait for {name}.")
        if pool.is_down and (left := pool.instance(0).not_before - now) > outcomes.WORTH_WAITING_S:
            return Refusal("unavailable", f"{pool.error} The next try is in {left:.0f} s.", left)
        pool.queue[ticket] = Waiting(now, conversation)
        return None

    def visit(self, name: str) -> Instance | None:
        """Admit a request that is no use of the model, if a replica is running and is to stay."""
        for instance in self.pools[name].instances.values():
            if instance.is_running and not instance.draining:
                instance.in_flight += 1
                return instance
        return None

    def withdraw(self, name: str, ticket: Ticket) -> None:
        """Forget a request that was still waiting."""
        if name in self.pools:
            self._touch(name).queue.pop(ticket, None)

    def leave(self, instance: Instance, now: float | None) -> None:
        """Note the end of a request that was admitted. A visit has no time."""
        instance.in_flight -= 1
        if now is not None:
            instance.last_used = now
        self._touched[instance.pool] = None

    def finished(self, instance: Instance, outcome: Outcome, now: float) -> None:
        """Note the end of the instance's move, whether it went well or not."""
        move, instance.move, pool = instance.move, None, instance.pool
        assert move
        crowded = any(outcomes.is_beside(instance, other) for other in self.census.active)
        was_guessed = instance.size is None
        self._settle(instance, outcome, now)
        refusal = outcomes.judge(move, outcome, crowded, was_guessed, now)
        if refusal and pool.is_down and not instance.retiring:
            self._refuse_all(pool, refusal)

    def found(self, instance: Instance, outcome: Outcome, now: float) -> None:
        """Note that somebody else has taken an instance that is not moving to another tier."""
        if outcome.tier == Tier.RUNNING:
            instance.arrived_at = instance.last_used = now
        self._settle(instance, outcome, now)

    def condemn(self, instance: Instance, why: str, now: float) -> None:
        """Note that a server that is not moving has died or hangs.

        The next plan clears it away, and a later one starts it again, with back-off.
        """
        instance.error = why
        self._order_now(instance, Tier.STOPPED, outcomes.CRASHED, now)

    def cut_short(self, instance: Instance, now: float) -> None:
        """Stop a retiring server without waiting for its last requests."""
        if instance.retiring and instance.tier and not instance.move:
            self._order_now(instance, Tier.STOPPED, instance.retiring, now)

    def observe(self, reading: Reading, epochs: Sequence[int], now: float) -> None:
        """Take in a reading of the GPUs. What no instance explains belongs to other programs.

        `epochs` is a copy of the memory's from before the reading, and the reading has only the
        instances that have not moved since.
        """
        for instance, used in reading.used.items():
            if used and instance.tier == Tier.RUNNING and not instance.move:
                outcome = Outcome(Tier.RUNNING, size=used, pieces=instance.pieces)
                self.memory.settle(instance, outcome, self.limits.host_ram, now)
        self.memory.observe(reading, epochs)
        self._touched |= self._unfit
        self._unfit.clear()

    def plan(self, now: float, moves: bool = True) -> Plan:
        """Decide. The moves and admissions that it returns count as made.

        Without `moves`, requests are only admitted to what runs, and all else is put off.
        """
        plan, self._pending = self._pending, Plan()
        while self._alarms and self._alarms[0][0] <= now:
            moment, _, pool = heapq.heappop(self._alarms)
            if pool.alarm_at == moment:
                pool.alarm_at, self._touched[pool] = math.inf, None
        if not moves:
            for pool in self._touched:
                self._admit(pool, plan, now)
            return plan
        touched, self._touched = self._touched, {}
        for pool in touched:
            if any(each.last_used == each.arrived_at for each in pool.instances.values()):
                self._admit(pool, plan, now)  # nobody sends it off before it has served
            self._review(pool, plan, now)
        touched |= dict.fromkeys(each.pool for each in self._move(touched, plan, now))
        for move in plan.moves:
            self._line.discard(move.instance)
            self.census.file(move.instance)
            self.memory.count_move(move.instance)
        for pool in touched:
            if self._admit(pool, plan, now):
                self._touched[pool] = None  # its place in the line has changed
        if self._alarms:
            plan.wake_by(self._alarms[0][0])
        return plan

    def _move(self, touched: Iterable[Pool], plan: Plan, now: float) -> list[Instance]:
        """Order this round's moves, and return the instances that were draining before it."""
        descent = Descent(self.census, self.limits, plan, now)
        planner = Planner(self.census, self.memory.capacity, self.limits, descent)

        def leaves_line(instance: Instance) -> bool:
            if not instance.move and not planner.bring_in(instance, self.memory.largest):
                self._unfit[instance.pool] = None
                return True
            return bool(instance.move)

        self._line.serve(leaves_line)
        for instance in self.census.active:
            plan.wake_by(descent.rest(instance))
        for pool in touched:
            for instance in pool.instances.values():
                if instance not in self.census.active:
                    self._set_alarm(pool, descent.rest(instance))
        descent.keep_budget()
        return planner.was_draining

    def _review(self, pool: Pool, plan: Plan, now: float) -> None:
        """Stop its retired servers that are idle, and put the replicas that it wants in line."""
        for instance in list(pool.retiring):
            if instance.move:
                continue
            if not instance.tier:
                del pool.retiring[instance]
            elif not instance.in_flight or instance.tier < Tier.RUNNING:
                plan.moves.append(instance.order(Tier.STOPPED, instance.retiring or "", now))
                self.census.file(instance)
        self._set_alarm(pool, pool.mark_spare(now))
        wanted = pool.wanted()
        for instance in list(pool.instances.values()):
            if instance not in wanted:
                self._line.discard(instance)
            elif not instance.tier and (why := self.memory.misfit(instance)):
                self._line.discard(instance)
                instance.error, instance.preload, instance.revive = why, False, False
                if pool.is_down:
                    self._refuse_all(pool, Refusal("no_room", why, outcomes.LONGEST_PAUSE_S), plan)
            elif instance.not_before > now:
                self._line.discard(instance)
                self._set_alarm(pool, instance.not_before)
            else:
                self._line.add(instance)

    def _touch(self, name: str) -> Pool:
        self._touched[pool := self.pools[name]] = None
        return pool

    def _set_alarm(self, pool: Pool, moment: float) -> None:
        if moment < pool.alarm_at:
            pool.alarm_at = moment
            heapq.heappush(self._alarms, (moment, next(self._order), pool))

    def _order_now(self, instance: Instance, target: Tier, why: str, now: float) -> None:
        self._pending.moves.append(instance.order(target, why, now))
        self.census.file(instance)
        self._touched[instance.pool] = None

    def _settle(self, instance: Instance, outcome: Outcome, now: float) -> None:
        instance.changes += 1
        self.memory.count_move(instance)
        self.memory.settle(instance, outcome, self.limits.host_ram, now)
        self._touched[instance.pool] = None
        if instance.model.pin:
            self._touched |= self._unfit

    def _change(self, pool: Pool, model: Model) -> None:
        before, pool.model = pool.model, model
        if model.fingerprint != before.fingerprint:
            self._retire(pool, "its settings have changed")
            pool.size, pool.has_started = model.memory, False
        elif model.memory != before.memory:
            pool.size = model.memory
            for each in pool.instances.values():
                known = (amount for amount in (model.memory, each.measured) if amount is not None)
                each.size = max(known, default=each.size)
                self.census.file(each)
        for instance in pool.instances.values():
            instance.model = model

    def _reshare(self, pool: Pool, share: Share) -> None:
        pool.share = share
        for instance in [each for each in pool.instances.values() if each.number >= share.most]:
            self._retire_one(instance, "fewer replicas are enough")

    def _retire(self, pool: Pool, why: str) -> None:
        for instance in list(pool.instances.values()):
            self._retire_one(instance, why)

    def _retire_one(self, instance: Instance, why: str) -> None:
        pool = instance.pool
        del pool.instances[instance.number]
        self._line.discard(instance)
        instance.retiring, instance.asked, instance.spare = why, False, False
        pool.retiring[instance] = self._touched[pool] = None

    def _admit(self, pool: Pool, plan: Plan, now: float) -> bool:
        waiting = len(pool.queue)
        while pool.queue:
            ticket, first = next(iter(pool.queue.items()))
            if not (instance := pool.admit(first.conversation, now)):
                break
            del pool.queue[ticket]
            plan.admitted.append((ticket, instance))
        return len(pool.queue) < waiting

    def _refuse_all(self, pool: Pool, refusal: Refusal, plan: Plan | None = None) -> None:
        (plan or self._pending).refused.extend((ticket, refusal) for ticket in pool.queue)
        pool.queue.clear()
        for instance in pool.instances.values():
            instance.asked = False
