"""How the replicas of one model are spread over a cluster's machines, and which gets a request."""

import math
from collections import Counter

from ckptscope.serving.config import Model
from ckptscope.serving.scheduling.placement import Placement
from ckptscope.serving.scheduling.pool import (
    Conversations,
    calm_s,
    requests_per_replica,
    whole_share,
)
from ckptscope.serving.scheduling.state import Share

_SHUNNED_S = 60.0  # a machine on which the model has failed


class Spread:
    """Its requests wait at the router until a machine has a place for them, so that a replica that
    has just started takes its part of the queue."""

    def __init__(self, model: Model, placement: Placement) -> None:
        self.model, self._placement = model, placement
        self.homes: list[str] = []  # the machine of each replica, the longest kept first
        self.open: Counter[str] = Counter()  # requests, by machine
        self.unloaded = False
        self._crowded_at = -math.inf
        self._shunned: dict[str, float] = {}
        self._conversations = Conversations[str]()

    def take_in(self, node: str, now: float) -> None:
        """Count the replicas that a machine has already."""
        count = self._placement.views[node].replicas.get(self.model.name, 0)
        self.homes += [node] * min(count, self.model.replicas.max - len(self.homes))
        self._crowded_at = now

    def shares(self, waiting: int, now: float, at_least: int = 0) -> dict[str, Share]:
        """Add or drop replicas to suit the load, and return what each machine is to run."""
        model, views = self.model, self._placement.views
        least = 0 if self.unloaded else whole_share(model).least
        needed = math.ceil((waiting + self.open.total()) / requests_per_replica(model))
        target = min(max(needed, least, at_least), model.replicas.max)
        self._shunned = {node: until for node, until in self._shunned.items() if until > now}
        for node in {*self.homes} & views.keys():
            fails = model.name in views[node].failing and not views[node].running.get(model.name)
            if fails and len(views.keys() - self._shunned.keys()) > 1:
                self._shunned[node] = now + _SHUNNED_S
        kept = [node for node in self.homes if node in views and node not in self._shunned]
        self.homes = kept[: model.replicas.max]
        if len(self.homes) <= max(target, 1):
            self._crowded_at = now
        elif now - self._crowded_at >= calm_s(model):
            self.homes.pop()
        self._placement.settle(model, self.homes)
        while len(self.homes) < target and views:
            self.homes.append(self._placement.emptiest(model, self.homes, self._shunned))
            self._placement.settle(model, self.homes)
        kept_by, wanted_by = Counter(self.homes[:least]), Counter(self.homes[:needed])
        return {
            node: Share(kept_by[node], count, wanted_by[node] if needed > 1 else 0)
            for node, count in Counter(self.homes).items()
        }

    def admit(self, conversation: str | None) -> str | None:
        """Count a request to the machine that should take it, if any has a place."""
        views, name, most = self._placement.views, self.model.name, self.model.concurrency
        homes = Counter(node for node in self.homes if node in views)
        running = +Counter({n: min(views[n].running.get(name, 0), homes[n]) for n in homes})
        if not running and homes:  # the request wakes the warmest, or learns why it does not start
            running[max(homes, key=lambda node: views[node].tiers.get(name, 0))] = 1
        busy = {node: self.open[node] / count for node, count in running.items()}
        if not (free := [node for node in busy if most is None or busy[node] < most]):
            return None
        chosen, known = min(free, key=busy.__getitem__), self._conversations.place(conversation)
        if known in free and busy[known] < busy[chosen] + requests_per_replica(self.model):
            chosen = known
        self._conversations.note(conversation, chosen)
        self.open[chosen] += 1
        return chosen
