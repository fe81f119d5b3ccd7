"""A backend that keeps an actor on each Ray node, and sends each request to the best of them."""

import asyncio
import dataclasses
import itertools
import math
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError

from ckptscope.cluster import nodes
from ckptscope.serving.config import Config, Model
from ckptscope.serving.distributed import joining
from ckptscope.serving.distributed.actor import News, NodeActor
from ckptscope.serving.exchange import UNREACHED, Call, Emit, Rejected, Reply
from ckptscope.serving.scheduling.placement import Placement

_MEMBERSHIP_S = 1.0
_JOIN_PATIENCE_S = 30.0
_REJOIN_S = (1.0, 60.0)
_CLOSE_PATIENCE_S = 90.0
_CALLS_AT_ONCE = 1_000_000  # a waiting request is a call, and `end` must never queue behind those


class Cluster:
    """Runs the models on every node that has CPUs or GPUs, and reserves those GPUs in Ray."""

    def __init__(self, config: Config, emit: Emit, address: str) -> None:
        self._config = dataclasses.replace(config, api_keys=())  # it is sent to every node
        self._emit, self._address = emit, address
        self._placement = Placement()
        self._actors: dict[str, Any] = {}  # like the next two, by Ray's node id
        self._statuses: dict[str, dict[str, Any]] = {}
        self._tenders: dict[str, asyncio.Task[None]] = {}
        self._joined = asyncio.Event()
        self._numbers = itertools.count()
        self._unplaced = 0
        # Models to start without a request, and those that a lost node was running.
        self._homeless = {name for name, m in config.models.items() if m.starts_unasked}

    async def open(self) -> None:
        joining.connect(self._address)
        await self._count_nodes()
        deadline = time.monotonic() + _JOIN_PATIENCE_S  # so that the first models spread over all
        while len(self._statuses) < len(self._tenders) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        actors = list(self._actors.values())
        for task in (self._watcher, *self._tenders.values()):
            task.cancel()
        closing = asyncio.gather(*(a.close.remote() for a in actors), return_exceptions=True)
        with suppress(TimeoutError):
            await asyncio.wait_for(closing, _CLOSE_PATIENCE_S)
        ray.shutdown()

    def status(self) -> list[dict[str, Any]]:
        return list(self._statuses.values())

    @asynccontextmanager
    async def exchange(self, name: str, call: Call) -> AsyncIterator[Reply]:
        began, number = time.monotonic(), next(self._numbers)
        node = await self._place(self._config.models[name])
        actor = self._actors[node]

        async def ask(answer: Awaitable[Any], code_if_lost: str) -> Any:
            try:
                value = await answer
            except RayError:
                if self._actors.get(node) is actor:
                    self._lose(node)
                raise Rejected(code_if_lost, f"The node that ran {name} was lost.", 1) from None
            if isinstance(value, Rejected):
                raise value
            return value

        async def read() -> bytes:
            part: bytes = await ask(actor.read.remote(number), "bad_gateway")
            return part

        try:
            await ask(actor.admit.remote(number, name), UNREACHED)
            waited_s = time.monotonic() - began
            status, headers = await ask(actor.send.remote(number, call), "bad_gateway")
            yield Reply(status, headers, read, waited_s)
        finally:
            actor.end.remote(number)

    async def _place(self, model: Model) -> str:
        """Choose a node, waiting for one if there is none."""
        if not self._placement.views and self._unplaced >= self._config.max_queue:
            raise Rejected("busy", f"{self._unplaced} requests already wait for a node.", 1)
        patience_s = self._config.max_wait
        self._unplaced += 1
        try:
            async with asyncio.timeout(patience_s if patience_s < math.inf else None):
                while (node := self._placement.choose(model)) is None:
                    self._joined.clear()
                    await self._joined.wait()
            return node
        except TimeoutError:
            raise Rejected("timeout", "The Ray cluster has no node to run it on.", 1) from None
        finally:
            self._unplaced -= 1

    async def _watch(self) -> None:
        while True:
            for name in sorted(self._homeless):
                if node := self._placement.choose(self._config.models[name]):
                    self._actors[node].preload.remote(name)
                    self._homeless.remove(name)
            await asyncio.sleep(_MEMBERSHIP_S)
            with suppress(RayError, OSError):  # the head is away; the actors carry on without it
                await self._count_nodes()

    async def _count_nodes(self) -> None:
        members = {
            node: member
            for node, member in (await asyncio.to_thread(nodes.living)).items()
            if any(map(member["Resources"].get, ("CPU", "GPU")))
        }
        for node in self._tenders.keys() - members.keys():
            self._tenders.pop(node).cancel()
            self._lose(node)
        for node in members.keys() - self._tenders.keys():
            self._tenders[node] = asyncio.create_task(self._tend(members[node]))

    async def _tend(self, member: dict[str, Any]) -> None:
        """Keep an actor on the node, and take in its news. A new one adopts the last's servers."""
        node, pause_s = member["NodeID"], _REJOIN_S[0]
        name = f"{member['NodeManagerHostname']}-{node[:6]}"
        options = {"num_gpus": member["Resources"].get("GPU", 0), "max_concurrency": _CALLS_AT_ONCE}
        while True:
            actor = nodes.start_actor(NodeActor, node, self._config, name, **options)
            try:
                if not (problem := await actor.open.remote()):
                    pause_s = _REJOIN_S[0]
                    while True:
                        self._take(node, actor, await actor.news.remote())
            except RayError as error:
                problem = None if node in self._actors else str(error).strip().splitlines()[-1]
            if problem:
                self._emit({"event": "notice", "node": name, "message": problem})
            self._lose(node)
            ray.kill(actor)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _REJOIN_S[1])

    def _take(self, node: str, actor: Any, news: News) -> None:
        if node not in self._actors:
            self._emit({"event": "node_joined", "node": news.status["name"]})
        self._actors[node], self._statuses[node] = actor, news.status
        self._placement.update(node, news.view)
        for name in self._placement.spares(node):  # as when a node was only thought to be lost
            actor.dismiss.remote(name)
        self._joined.set()
        for event in news.events:
            self._emit(event)

    def _lose(self, node: str) -> None:
        if not (status := self._statuses.pop(node, None)):
            return
        for name, model in self._config.models.items():
            was_running = status["models"].get(name, {}).get("state") == "running"
            if self._placement.home(name) == node and (was_running or model.is_wanted):
                self._homeless.add(name)
        del self._actors[node]
        self._placement.remove(node)
        self._emit({"event": "node_lost", "node": status["name"]})
