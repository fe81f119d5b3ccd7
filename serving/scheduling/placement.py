"""Which machine of a cluster gets a request."""

from collections.abc import Mapping
from typing import NamedTuple

from ckptscope.serving.config import Model
from ckptscope.serving.scheduling.scheduler import Scheduler
from ckptscope.serving.scheduling.state import Tier

_FAILURES_TO_MOVE_ON = 2


class View(NamedTuple):
    """What a router knows of one machine. Models that it has never been asked for are absent."""

    tiers: Mapping[str, Tier]  # the better of where each is and where it is going
    failing: frozenset[str]  # those that cannot fit there, or keep failing to start
    gpus: tuple[int, ...]  # the bytes of each that other programs leave


def view(scheduler: Scheduler) -> View:
    """Return the view of the machine that this scheduler runs."""
    tiers = {tenant.name: max(tenant.tier, tenant.heading) for tenant in scheduler.live}
    failing = frozenset(
        name
        for name, tenant in scheduler.tenants.items()
        if tenant.error and (tenant.failures >= _FAILURES_TO_MOVE_ON or scheduler.misfit(name))
    )
    return View(tiers, failing, tuple(scheduler.capacity))


class Placement:
    """Sends a model's requests to where it is warmest, and a cold model to the emptiest machine.

    A model keeps its home until that machine is lost or fails it, so that a view that is a moment
    old does not start it twice.
    """

    def __init__(self) -> None:
        self.views: dict[str, View] = {}
        self._homes: dict[str, str] = {}
        self._residents: dict[str, dict[str, Model]] = {}

    def update(self, node: str, news: View) -> None:
        """Take in a machine's latest view. Its first makes it a member."""
        self.views[node] = news
        self._residents.setdefault(node, {})

    def remove(self, node: str) -> None:
        """Forget a machine that was lost."""
        self.views.pop(node, None)
        for name in self._residents.pop(node, ()):
            del self._homes[name]

    def home(self, name: str) -> str | None:
        """Return the machine to which the model was last sent, if that is still there."""
        return self._homes.get(name)

    def spares(self, node: str) -> list[str]:
        """Return the machine's models that have a process at their home too, which is another."""
        homes = ((name, self._homes.get(name, node)) for name in self.views[node].tiers)
        return [name for name, home in homes if home != node and self.views[home].tiers.get(name)]

    def choose(self, model: Model) -> str | None:
        """Return the machine for a request, or None if there is no machine at all."""
        name, home = model.name, self._homes.get(model.name)
        if home and self.views[home].tiers.get(name) == Tier.RUNNING:
            return home
        if not self.views:
            return None

        def badness(node: str) -> tuple[float, ...]:
            seen = self.views[node]
            roomy = sum(capacity >= (model.memory or 0) for capacity in seen.gpus)
            tier = seen.tiers.get(name, Tier.STOPPED)
            return -tier, roomy < model.gpu_count, name in seen.failing, node != home

        ranks = {node: badness(node) for node in self.views}
        best = min(ranks.values())
        node = min((node for node in ranks if ranks[node] == best), key=self._load)
        if node != home:
            if home:
                del self._residents[home][name]
            self._homes[name] = node
            self._residents[node][name] = model
        return node

    def _load(self, node: str) -> float:
        """The share of its GPUs that its models would take. One of unknown size counts as one."""
        gpus = self.views[node].gpus or (1,)
        each = max(max(gpus), 1)
        models = self._residents[node].values()
        return sum((m.memory or each) * max(m.gpu_count, 1) for m in models) / (each * len(gpus))
