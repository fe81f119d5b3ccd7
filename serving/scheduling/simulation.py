"""The real scheduler and placement, run against a made-up clock, servers and load."""

import heapq
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ckptscope.serving.config import Model
from ckptscope.serving.scheduling import placement
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.scheduler import Scheduler
from ckptscope.serving.scheduling.state import Limits, Move, Outcome, Pieces, Refusal, Tier

_NEWS_S = 0.5  # how old a router's view of a machine may be


class SimulatedServer(NamedTuple):
    """What a simulated model really takes, which the scheduler learns only as it would in life."""

    model: Model
    size: int
    context: int
    image: int
    pieces: Pieces | None = None  # of all that it has when it runs


@dataclass(eq=False)
class Request:
    model: str
    arrival: float
    seconds: float  # that it takes once it is admitted
    wait: float | None = None
    refusal: Refusal | None = None
    conversation: str | None = None
    replica: int | None = None  # that served it


@dataclass
class Tally:
    moves: Counter[tuple[Tier, Tier]] = field(default_factory=Counter)
    decision_s: list[float] = field(default_factory=list)  # real time, for each round of planning


def skewed_load(
    names: Sequence[str], per_second: float, seconds: float, mean_s: float, seed: int = 0
) -> Iterator[Request]:
    """Yield Poisson arrivals, in which the n-th model gets 1/n of the first one's share."""
    chance = random.Random(seed)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(names) + 1)))
    now = 0.0
    while (now := now + chance.expovariate(per_second)) < seconds:
        (name,) = chance.choices(names, cum_weights=weights)
        yield Request(name, now, chance.expovariate(1 / mean_s))


class Simulation:
    """`machines` has the GPUs' sizes for each. `cost` gives the seconds that a move takes."""

    def __init__(
        self,
        servers: Iterable[SimulatedServer],
        machines: Iterable[Sequence[int]],
        limits: Limits,
        cost: Callable[[Move], float],
    ) -> None:
        self.servers = {server.model.name: server for server in servers}
        models = [server.model for server in self.servers.values()]
        self.nodes = {str(n): Scheduler(models, gpus, limits) for n, gpus in enumerate(machines)}
        self.now, self.tally = 0.0, Tally()
        self._cost = cost
        self._placement = placement.Placement()
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._wake_at = dict.fromkeys(self.nodes, math.inf)
        self._viewed_at = dict.fromkeys(self.nodes, 0.0)
        for node, scheduler in self.nodes.items():
            self._placement.update(node, placement.view(scheduler))

    def run(self, requests: Iterable[Request], check: Callable[[], None] = lambda: None) -> None:
        """Serve the requests, filling in their waits, until nothing more happens.

        `check` is called after every event.
        """
        for request in requests:
            self._at(request.arrival, partial(self._arrive, request))
        while self._agenda:
            self.now, _, happen = heapq.heappop(self._agenda)
            happen()
            check()

    def outcome(self, move: Move) -> Outcome:
        """Return how the move ends. Here it always goes well."""
        server = self.servers[move.model]
        pieces, context = server.pieces, server.context if server.pieces else None
        if move.is_chore:
            return Outcome(move.target, host=server.image if move.keep_copy else 0, pieces=pieces)
        if move.target <= Tier.STORE:
            return Outcome(move.target)
        if move.target == Tier.PARKED and pieces:
            left = min(max(0, (move.holds or 0) - server.context), pieces.movable)
            pieces = Pieces(left, max(0, pieces.dead - (pieces.movable - left)))
            return Outcome(move.target, context=context, host=server.image, pieces=pieces)
        if move.target < Tier.RUNNING:
            return Outcome(move.target, context=server.context, host=server.image)
        host = server.image if server.model.keep and move.source >= Tier.HOST else 0
        return Outcome(move.target, server.size, context, host, pieces=pieces)

    def _at(self, moment: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (moment, next(self._order), happen))

    def _arrive(self, request: Request) -> None:
        node = self._placement.choose(self.servers[request.model].model)
        assert node is not None
        verdict = self.nodes[node].arrive(request.model, request, self.now, request.conversation)
        if isinstance(verdict, Refusal):
            request.refusal = verdict
        elif verdict:
            self._serve(node, request, verdict)
        self._plan(node)

    def _serve(self, node: str, request: Request, instance: Instance) -> None:
        def leave() -> None:
            self.nodes[node].leave(instance, self.now)
            self._plan(node)

        request.wait, request.replica = self.now - request.arrival, instance.number
        self._at(self.now + request.seconds, leave)

    def _finish(self, node: str, move: Move) -> None:
        self.tally.moves[move.source, move.target] += 1
        self.nodes[node].finished(move.instance, self.outcome(move), self.now)
        self._plan(node)

    def _wake(self, node: str) -> None:
        if self._wake_at[node] == self.now:
            self._wake_at[node] = math.inf
            self._plan(node)

    def _plan(self, node: str) -> None:
        began = time.perf_counter()
        plan = self.nodes[node].plan(self.now)
        self.tally.decision_s.append(time.perf_counter() - began)
        for ticket, instance in plan.admitted:
            assert isinstance(ticket, Request)
            self._serve(node, ticket, instance)
        for ticket, refusal in plan.refused:
            assert isinstance(ticket, Request)
            ticket.refusal = refusal
        for move in plan.moves:
            self._at(self.now + self._cost(move), partial(self._finish, node, move))
        if plan.wake_at < self._wake_at[node]:
            self._wake_at[node] = plan.wake_at
            self._at(plan.wake_at, partial(self._wake, node))
        # As in life, a lone machine has no router to tell.
        if len(self.nodes) > 1 and self.now - self._viewed_at[node] >= _NEWS_S:
            self._viewed_at[node] = self.now
            self._placement.update(node, placement.view(self.nodes[node]))
