"""Which machine of a cluster gets a request."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ckptscope.serving.config import Model
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.scheduler import Scheduler
from ckptscope.serving.scheduling.state import Tier

_FAILURES_TO_MOVE_ON = 2


class View(NamedTuple):
    """What a router knows of one machine. Models that it has never been asked for are absent."""

    tiers: Mapping[str, Tier]  # the better of where each is and where it is going
    failing: frozenset[str]  # those that cannot fit there, or keep failing to start
    gpus: tuple[int, ...]  # the bytes of each that other programs leave
    replicas: Mapping[str, int] = {}  # how many of each have a process
    running: Mapping[str, int] = {}


def view(scheduler: Scheduler) -> View:
    """Return the view of the machine that this scheduler runs."""
    tiers: dict[str, Tier] = {}
    replicas: Counter[str] = Counter()
    running: Counter[str] = Counter()
    for each in scheduler.census.live:
        if not each.retiring:
            tiers[each.name] = max(tiers.get(each.name, Tier.STOPPED), each.tier, each.heading)
            replicas[each.name] += 1
            running[each.name] += each.is_running
    failing = frozenset(
        name
        for name, pool in scheduler.pools.items()
        if pool.instances and any(_fails(scheduler, each) for each in pool.instances.values())
    )
    return View(tiers, failing, tuple(scheduler.memory.capacity), replicas, running)


def _fails(scheduler: Scheduler, instance: Instance) -> bool:
    if not instance.error:
        return False
    return instance.failures >= _FAILURES_TO_MOVE_ON or bool(scheduler.memory.misfit(instance))


class Placement:
    """Sends a model's requests to where it is warmest, and a cold model to the emptiest machine.

    A model keeps its home until that machine is lost or fails it, so that a view that is a moment
    old does not start it twice.
    """

    def __init__(self) -> None:
        self.views: dict[str, View] = {}
        self._homes: dict[str, str] = {}
        self._residents: dict[str, dict[str, int]] = {}  # what each model would take there

    def update(self, node: str, news: View) -> None:
        """Take in a machine's latest view. Its first makes it a member."""
        self.views[node] = news
        self._residents.setdefault(node, {})

    def remove(self, node: str) -> None:
        """Forget a machine that was lost."""
        self.views.pop(node, None)
        for name in self._residents.pop(node, ()):
            self._homes.pop(name, None)

    def forget(self, name: str) -> None:
        """Forget where a model belongs."""
        self._homes.pop(name, None)
        for residents in self._residents.values():
            residents.pop(name, None)

    def settle(self, model: Model, homes: Sequence[str]) -> None:
        """Note the machine of each replica of a model that has several."""
        self.forget(model.name)
        for node, count in Counter(homes).items():
            self._residents[node][model.name] = count * self._weight(model, node)

    def emptiest(self, model: Model, homes: Sequence[str], shunned: Collection[str]) -> str:
        """Return the machine for one more replica: the one that has fewest for its GPUs."""

        def badness(node: str) -> tuple[float, ...]:
            crowd = homes.count(node) / max(len(self.views[node].gpus), 1)
            return not self._has_room(model, node), node in shunned, crowd, self._load(node)

        return min(self.views, key=badness)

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
            tier = seen.tiers.get(name, Tier.STOPPED)
            return -tier, not self._has_room(model, node), name in seen.failing, node != home

        ranks = {node: badness(node) for node in self.views}
        best = min(ranks.values())
        node = min((node for node in ranks if ranks[node] == best), key=self._load)
        if node != home:
            if home:
                del self._residents[home][name]
            self._homes[name] = node
            self._residents[node][name] = self._weight(model, node)
        return node

    def _has_room(self, model: Model, node: str) -> bool:
        roomy = sum(capacity >= (model.memory or 0) for capacity in self.views[node].gpus)
        return roomy >= model.gpu_count

    def _weight(self, model: Model, node: str) -> int:
        """The bytes that a replica would take there. One of unknown size counts as a whole GPU."""
        return (model.memory or max((*self.views[node].gpus, 1))) * max(model.gpu_count, 1)

    def _load(self, node: str) -> float:
        """The share of its GPUs that its models would take."""
        gpus = self.views[node].gpus or (1,)
        return sum(self._residents[node].values()) / (max(*gpus, 1) * len(gpus))
