"""A backend that runs the models on a Ray cluster, and sends each request to the best node."""

import asyncio
import itertools
import math
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError

from ckptscope.serving.config import Config, Model
from ckptscope.serving.distributed import joining
from ckptscope.serving.distributed.actor import News
from ckptscope.serving.distributed.members import Members
from ckptscope.serving.distributed.replicas import Replicated
from ckptscope.serving.exchange import (
    LOG_BYTES,
    UNREACHED,
    Call,
    Directions,
    Emit,
    Rejected,
    Reply,
    asleep,
    no_such_model,
)
from ckptscope.serving.scheduling.placement import Placement
from ckptscope.serving.scheduling.pool import whole_share
from ckptscope.serving.scheduling.scheduler import ON_DEMAND
from ckptscope.serving.scheduling.state import Share

_MEMBERSHIP_S = 1.0
_CLOSE_PATIENCE_S = 90.0  # beyond the servers' own
_HURRIED_S = 15.0


class Cluster:
    """Runs the models on every node that has CPUs or GPUs, and reserves those GPUs in Ray."""

    def __init__(self, config: Config, emit: Emit, address: str) -> None:
        self._config, self._address = config, address
        self._members = Members(config.without_keys(), emit, self._take, self._lose)
        self._actors = self._members.actors
        self._placement = Placement()
        self._replicated: dict[str, Replicated] = {}
        self._homeless: set[str] = set()  # to start without a request, as after the loss of a node
        self._unloaded: set[str] = set()
        self._joined, self._hurrying = asyncio.Event(), asyncio.Event()
        self._numbers = itertools.count()
        self._unplaced = 0

    async def open(self, predecessor: Directions | None = None) -> None:
        joining.connect(self._address)
        await self._members.open(predecessor)
        for model in self._config.models.values():
            self._arrange(model)
        self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        async def hurried() -> None:
            await self._hurrying.wait()
            await asyncio.sleep(_HURRIED_S)

        self._watcher.cancel()
        self._members.close()
        patience_s = _CLOSE_PATIENCE_S + max(m.stop_timeout for m in self._config.models.values())
        ends = [asyncio.create_task(work) for work in (self._ask_all("close"), hurried())]
        await asyncio.wait(ends, timeout=patience_s, return_when=asyncio.FIRST_COMPLETED)
        for task in ends:
            task.cancel()
        ray.shutdown()

    def hurry(self) -> None:
        self._hurrying.set()
        for actor in self._actors.values():
            actor.hurry.remote()

    async def reload(self, config: Config) -> None:
        self._members.config = config.without_keys()
        await self._ask_all("reload", self._members.config)
        before, self._config = self._config, config
        for name in before.models.keys() - config.models.keys():
            self._homeless.discard(name)
            self._placement.forget(name)
            if replicated := self._replicated.pop(name, None):
                replicated.dissolve()
        for name, model in config.models.items():
            if before.models.get(name) != model or name in self._unloaded:
                self._arrange(model)
        self._unloaded.clear()
        self._start_unasked()

    async def offer(self) -> Directions:
        return await self._ask_all("offer")

    def has_handed_over(self) -> bool:
        return self._members.has_resigned

    def resign(self) -> None:
        self._members.has_resigned = True

    def guests(self) -> int:
        return sum(news.guests for news in self._members.news.values())

    def problems(self) -> list[str]:
        """While one node is well the cluster serves. A new gateway would not mend the others."""
        each = [news.problems for news in self._members.news.values()]
        return ["no nodes"] if not each else each[0] if all(each) else []

    def unready(self) -> list[str]:
        views = self._placement.views.values()
        pinned = (name for name, model in self._config.models.items() if model.pin)
        kept = (name for name in pinned if name not in self._unloaded)
        return [name for name in kept if not any(view.running.get(name) for view in views)]

    def status(self) -> list[dict[str, Any]]:
        """Requests that wait here are shown at the first machine of their model."""
        found = {node: news.status for node, news in self._members.news.items()}
        for name, replicated in self._replicated.items():
            rows = ((node, status["models"].get(name)) for node, status in found.items())
            for node, row in itertools.islice(filter(lambda pair: pair[1], rows), 1):
                row = row | {"waiting": row["waiting"] + replicated.waiting}
                found[node] = found[node] | {"models": found[node]["models"] | {name: row}}
        return list(found.values())

    @asynccontextmanager
    async def exchange(self, name: str, call: Call) -> AsyncIterator[Reply]:
        began, number = time.monotonic(), next(self._numbers)
        async with self._placed(self._model(name), call) as node:
            if not (actor := self._actors.get(node)):
                raise Rejected(UNREACHED, f"The node that ran {name} was lost.", 1)

            async def read() -> bytes:
                part: bytes = await self._answer(node, actor.read.remote(number), "bad_gateway")
                return part

            try:
                admitted = actor.admit.remote(number, name, call.conversation, call.wakes)
                await self._answer(node, admitted, UNREACHED)
                waited_s = time.monotonic() - began
                sent = actor.send.remote(number, call)
                status, headers, port = await self._answer(node, sent, "bad_gateway")
                yield Reply(status, headers, read, waited_s, port)
            finally:
                actor.end.remote(number)

    async def load(self, name: str) -> None:
        model = self._model(name)
        self._wake(model)
        if (replicated := self._replicated.get(name)) and self._actors:
            replicated.balance(at_least=1)
            node = replicated.spread.homes[0]
        else:
            async with self._waiting(name, self._unplaced):
                node = await self._home(model)
        await self._answer(node, self._actors[node].load.remote(name), "unavailable")
        await self._fresh_news()

    async def unload(self, name: str) -> None:
        self._model(name)
        self._unloaded.add(name)
        self._homeless.discard(name)
        if replicated := self._replicated.get(name):
            replicated.spread.unloaded, replicated.spread.homes = True, []
            replicated.balance()
        await self._ask_all("unload", name)
        await self._fresh_news()

    async def log(self, name: str, most_bytes: int = LOG_BYTES) -> str:
        self._model(name)
        names = {node: news.status["name"] for node, news in self._members.news.items()}
        logs = {
            n: text for n, text in (await self._ask_all("log", name, most_bytes)).items() if text
        }
        if len(logs) < 2:
            return "".join(logs.values())
        most = most_bytes // len(logs)
        return "\n".join(f"==> {names.get(n, n)} <==\n{text[-most:]}" for n, text in logs.items())

    def _model(self, name: str) -> Model:
        if name not in self._config.models:
            raise no_such_model(name)
        return self._config.models[name]

    async def _answer(self, node: str, answer: Awaitable[Any], code_if_lost: str) -> Any:
        actor = self._actors.get(node)
        try:
            value = await answer
        except RayError:
            if self._actors.get(node) is actor:
                self._members.lose(node)
            raise Rejected(code_if_lost, "The node that ran the model was lost.", 1) from None
        if isinstance(value, Rejected):
            raise value
        return value

    async def _ask_all(self, method: str, *arguments: Any) -> dict[str, Any]:
        """Return each node's answer. One that is lost meanwhile has none."""
        calls = {n: getattr(actor, method).remote(*arguments) for n, actor in self._actors.items()}
        answers = await asyncio.gather(*calls.values(), return_exceptions=True)
        for answer in answers:
            if isinstance(answer, Rejected):
                raise answer
        pairs = zip(calls, answers, strict=True)
        return {node: answer for node, answer in pairs if not isinstance(answer, BaseException)}

    async def _fresh_news(self) -> None:
        """Wait until the status shows what has just been done."""
        for _ in range(2):  # the first may have been on its way already
            stale = dict(self._members.news)
            while any(self._members.news.get(node) is news for node, news in stale.items()):
                await asyncio.sleep(0.02)

    @asynccontextmanager
    async def _placed(self, model: Model, call: Call) -> AsyncIterator[str]:
        """Choose the node for a request, waiting for one if there is none."""
        name, replicated = model.name, self._replicated.get(model.name)
        if not call.wakes:
            views = self._placement.views
            if not (running := [node for node in views if views[node].running.get(name)]):
                raise asleep(name)
            yield running[0]
            return
        self._wake(model)
        async with self._waiting(name, replicated.waiting if replicated else self._unplaced):
            node = await (replicated.enter(call.conversation) if replicated else self._home(model))
        try:
            yield node
        finally:
            if replicated:
                replicated.leave(node)

    @asynccontextmanager
    async def _waiting(self, name: str, others: int) -> AsyncIterator[None]:
        if others >= self._config.max_queue:
            raise Rejected("busy", f"{others} requests already wait for a node.", 1)
        patience_s = self._config.max_wait
        try:
            async with asyncio.timeout(patience_s if patience_s < math.inf else None):
                yield
        except TimeoutError:
            why = f"No node of the Ray cluster had a place for {name} within {patience_s:g} s."
            raise Rejected("timeout", why, 1) from None

    async def _home(self, model: Model) -> str:
        self._unplaced += 1
        try:
            while (node := self._placement.choose(model)) is None:
                self._joined.clear()
                await self._joined.wait()
            return node
        finally:
            self._unplaced -= 1

    def _wake(self, model: Model) -> None:
        if model.name in self._unloaded:
            self._unloaded.remove(model.name)
            self._arrange(model)

    def _arrange(self, model: Model) -> None:
        """See to a model that is new, has changed, or is wanted again."""
        name, replicated = model.name, self._replicated.get(model.name)
        if model.replicas.max > 1:
            if not replicated:
                self._placement.forget(name)
                replicated = self._replicated[name] = Replicated(
                    model, self._placement, self._assign
                )
            replicated.spread.model, replicated.spread.unloaded = model, False
        else:
            homes = {self._placement.home(name)}
            if replicated:
                homes |= {*replicated.shares}
                self._replicated.pop(name).dissolve()
                self._placement.forget(name)
            for node in homes & self._actors.keys():
                self._actors[node or ""].assign.remote(name, ON_DEMAND, False)
        if model.preload or whole_share(model).least:
            self._homeless.add(name)

    def _assign(self, node: str, name: str, share: Share | None) -> None:
        if (actor := self._actors.get(node)) and share:
            actor.assign.remote(name, share, False)
        elif actor:
            actor.dismiss.remote(name)

    def _start_unasked(self) -> None:
        for name in sorted(self._homeless) if self._actors else ():
            model = self._config.models[name]
            if replicated := self._replicated.get(name):
                replicated.balance(at_least=1)
                node: str | None = replicated.spread.homes[0]
                share = replicated.shares[replicated.spread.homes[0]]
            else:
                node, share = self._placement.choose(model), whole_share(model)
            self._actors[node or ""].assign.remote(name, share, True)
            self._homeless.remove(name)

    async def _watch(self) -> None:
        while not self._members.has_resigned:
            self._start_unasked()
            for replicated in self._replicated.values():
                replicated.balance()
            await asyncio.sleep(_MEMBERSHIP_S)
            with suppress(RayError, OSError):  # the head is away; the actors carry on without it
                await self._members.count()

    def _take(self, node: str, news: News, is_new: bool) -> None:
        self._placement.update(node, news.view)
        spares = self._placement.spares(node)  # as when a node was only thought to be lost
        for name, replicated in self._replicated.items():
            if is_new:
                replicated.spread.take_in(node, time.monotonic())
            if is_new or replicated.waiting:
                replicated.balance()
            if name in news.view.tiers and node not in replicated.shares:
                spares.append(name)
        for name in spares:
            self._assign(node, name, None)
        self._joined.set()

    def _lose(self, node: str, last: News) -> None:
        for name, model in self._config.models.items():
            is_missed = last.view.running.get(name) or whole_share(model).least
            if self._placement.home(name) == node and is_missed and name not in self._unloaded:
                self._homeless.add(name)
        self._placement.remove(node)
        for name, replicated in self._replicated.items():
            if replicated.shares.pop(node, None) and last.view.running.get(name):
                self._homeless.add(name)
            replicated.spread.homes = [home for home in replicated.spread.homes if home != node]
