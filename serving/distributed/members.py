"""Keeps an actor on each Ray node that has CPUs or GPUs, and takes in its news."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from ckptscope.cluster import nodes
from ckptscope.errors import Error
from ckptscope.serving.config import Config
from ckptscope.serving.distributed.actor import News, NodeActor, Reservation
from ckptscope.serving.exchange import Directions, Emit
from ckptscope.serving.machine.threads import blocking

_JOIN_PATIENCE_S = 30.0
_TAKE_OVER_PATIENCE_S = 300.0
_REJOIN_S = (1.0, 60.0)
_SILENCE_S = 60.0  # an actor gives news twice a second
_CALLS_AT_ONCE = 1_000_000  # a waiting request is a call, and `end` must never queue behind those


class Members:
    """Its dictionaries are by Ray's node ids. `on_loss` is given the node's last news."""

    def __init__(
        self,
        config: Config,
        emit: Emit,
        on_news: Callable[[str, News, bool], None],
        on_loss: Callable[[str, News], None],
    ) -> None:
        self.config, self._emit = config, emit
        self._on_news, self._on_loss = on_news, on_loss
        self.actors: dict[str, Any] = {}
        self.news: dict[str, News] = {}
        self.has_resigned = False  # another gateway keeps the actors now
        self._tenders: dict[str, asyncio.Task[None]] = {}
        self._directions: Directions = {}

    async def open(self, predecessor: Directions | None) -> None:
        """Wait for the nodes that are there now, so that the first models spread over all."""
        self._directions = dict(predecessor or {})
        await self.count()
        patience_s = _TAKE_OVER_PATIENCE_S if predecessor else _JOIN_PATIENCE_S
        deadline = time.monotonic() + patience_s
        while len(self.news) < len(self._tenders) and time.monotonic() < deadline:
            if (
                predecessor
                and not self._directions.keys() & self._tenders.keys() - self.news.keys()
            ):
                break
            await asyncio.sleep(0.05)
        if predecessor and not self.news:
            self.close()
            raise Error("No node could be taken over, so the running gateway goes on.")

    def close(self) -> None:
        for task in self._tenders.values():
            task.cancel()

    async def count(self) -> None:
        """Look for nodes that have come or gone."""
        members = {
            node: member
            for node, member in (await blocking(nodes.living)).items()
            if any(map(member["Resources"].get, ("CPU", "GPU")))
        }
        for node in self._tenders.keys() - members.keys():
            self._tenders.pop(node).cancel()
            self.lose(node)
        for node in () if self.has_resigned else members.keys() - self._tenders.keys():
            self._tenders[node] = asyncio.create_task(self._tend(members[node]))

    def lose(self, node: str) -> None:
        if last := self.news.pop(node, None):
            del self.actors[node]
            self._on_loss(node, last)
            self._emit({"event": "node_lost", "node": last.status["name"]})

    async def _tend(self, member: dict[str, Any]) -> None:
        """Keep an actor on the node. A new one adopts the last one's servers."""
        node, pause_s = member["NodeID"], _REJOIN_S[0]
        name = f"{member['NodeManagerHostname']}-{node[:6]}"
        gpus = member["Resources"].get("GPU", 0)
        while not self.has_resigned:
            # The actor that we take over from has the GPUs in Ray's books until its last request.
            directions, config = self._directions.get(node), self.config
            options = {"num_gpus": 0 if directions else gpus, "max_concurrency": _CALLS_AT_ONCE}
            actors = [actor := nodes.start_actor(NodeActor, node, config, name, **options)]
            if directions and gpus:
                actors.append(nodes.start_actor(Reservation, node, num_gpus=gpus))
            try:
                if not (problem := await actor.open.remote(directions)):
                    pause_s = _REJOIN_S[0]
                    await self._listen(node, actor, config)
            except TimeoutError:
                problem = f"It has said nothing for {_SILENCE_S:g} s, so it gets a new actor."
            except RayError as error:
                problem = None if node in self.actors else str(error).strip().splitlines()[-1]
            if problem:
                self._emit({"event": "notice", "node": name, "message": problem})
            self._directions.pop(node, None)
            self.lose(node)
            for each in actors:
                with suppress(RayError):
                    ray.kill(each)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _REJOIN_S[1])

    async def _listen(self, node: str, actor: Any, config: Config) -> None:
        """Take in its news, until a gateway that took its servers over has failed."""
        while True:
            async with asyncio.timeout(_SILENCE_S):
                news: News = await actor.news.remote()
            if news.is_orphaned and not self.has_resigned:
                return
            if is_new := node not in self.actors:
                if config is not self.config:  # there was a reload while it opened
                    await actor.reload.remote(config := self.config)
                    continue
                self._emit({"event": "node_joined", "node": news.status["name"]})
            self.actors[node], self.news[node] = actor, news
            self._on_news(node, news, is_new)
            for event in news.events:
                self._emit(event)
