"""One machine as a backend: its parts put together, and what an operator can ask of it."""

import asyncio
import dataclasses
import socket
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from typing import Any

from ckptscope.checkpoint.host import nvml
from ckptscope.serving.config import Config
from ckptscope.serving.exchange import (
    LOG_BYTES,
    Call,
    Directions,
    Emit,
    Rejected,
    Reply,
    no_such_model,
)
from ckptscope.serving.machine import adoption, gpus, lease, logs, status
from ckptscope.serving.machine.admissions import Admissions
from ckptscope.serving.machine.mover import Mover
from ckptscope.serving.machine.records import Records
from ckptscope.serving.machine.site import Site
from ckptscope.serving.machine.succession import Predecessor, Successor
from ckptscope.serving.machine.threads import blocking
from ckptscope.serving.machine.upstream import Connections
from ckptscope.serving.machine.watchdog import Watchdog
from ckptscope.serving.scheduling import placement
from ckptscope.serving.scheduling.pool import whole_share
from ckptscope.serving.scheduling.scheduler import ON_DEMAND, Scheduler
from ckptscope.serving.scheduling.state import Limits, Share, Tier

HERE = "here"  # the one machine in a gateway's directions, when it has no cluster

_POLL_S = 0.02
_HEAD_START_SHARE = 0.25  # of `max_wait`, so that a lower priority is still served in time


class Node:
    """A backend that runs the models here. In a `cluster`, its router says what is to run."""

    def __init__(self, config: Config, emit: Emit, cluster: bool = False) -> None:
        self.name = socket.gethostname()
        self._config, self._emit, self._cluster = config, emit, cluster
        self._held = ExitStack()
        self._predecessor: Predecessor | None = None
        self._successor: Successor | None = None
        self._reaper: asyncio.Task[None] | None = None

    async def open(self, predecessor: Directions | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        with ExitStack() as held:
            held.enter_context(nvml.kept_open())
            cards = gpus.visible()
            if predecessor:
                self._predecessor = Predecessor(predecessor[HERE])
                held.callback(self._predecessor.close)
                records = await self._predecessor.records()
            else:
                records = Records.take(self._config.path, shared=self._cluster)
            held.callback(records.close)
            self._site = Site(self._config, records, logs.Logs(records.folder), cards, self._notice)
            self._site.suspends_before_ending = gpus.ending_may_hang_the_host()
            await self._adopt()
            self._held = held.pop_all()
        if not cards:
            self._notice(
                f"No NVIDIA GPU was found on {self.name}, so nothing is being swapped. "
                "Servers start on demand, and stop when their ttl is over."
            )
        self._connections = Connections()
        self._preload(())
        await self._watchdog.start()
        self._mover.restock()
        self._mover.plan()

    async def close(self) -> None:
        self._watchdog.close()
        if self._successor:
            self._successor.close()
        await self._connections.close()
        if self._reaper:
            self._reaper.cancel()
        else:
            self._site.is_paused = False
            await self._mover.close()
        self._held.close()

    def hurry(self) -> None:
        self._site.hurrying.set()

    async def reload(self, config: Config) -> None:
        await self._in_charge()
        before, self._config = self._config, config
        self._site.config = config
        verdicts = list(self._site.rehearsed.items())  # those that failed get another try
        self._site.rehearsed = {trial: True for trial, ok in verdicts if ok}
        self._scheduler.configure(config.models.values(), self._limits())
        for name in self._mover.failures.keys() - config.models.keys():
            del self._mover.failures[name]
        self._preload({name for name, m in before.models.items() if config.models.get(name) == m})
        self._mover.plan()
        self._mover.call_off_starts()

    async def offer(self) -> Directions:
        if not self._successor:
            self._successor = Successor(self._mover, self._watchdog, self._admissions, self._let_go)
        return {HERE: self._successor.address}

    def has_handed_over(self) -> bool:
        return bool(self._reaper)

    def resign(self) -> None:
        """There is nothing to add: it has known since the servers went."""

    def is_orphaned(self) -> bool:
        """Return whether the gateway that took the servers over has gone too."""
        return bool(
            self._successor and self._successor.channel and self._successor.channel.is_closed
        )

    def guests(self) -> int:
        if not (before := self._predecessor):
            return 0
        return before.requests + (before.is_there and self.has_handed_over())

    @asynccontextmanager
    async def exchange(self, name: str, call: Call) -> AsyncIterator[Reply]:
        admitted = self.admitted(name, call.conversation, call.wakes)
        async with admitted as right, self.sent(right, call) as reply:
            yield reply

    @asynccontextmanager
    async def admitted(
        self, name: str, conversation: str | None = None, wakes: bool = True
    ) -> AsyncIterator[lease.Lease]:
        """Keep one of the model's servers running during the block."""
        right = await self._admissions.admit(name, conversation, wakes)
        try:
            yield right
        finally:
            right.release(right.timed_out)

    def sent(self, right: lease.Lease, call: Call) -> AbstractAsyncContextManager[Reply]:
        """Send the call to the server that has admitted it. Leaving the block hangs up."""
        return lease.sent(self._connections, right, call)

    def assign(self, name: str, share: Share, preload: bool) -> None:
        """Say how many of the model's replicas belong here, and whether to start them unasked."""
        if name in self._scheduler.pools:
            self._scheduler.assign(name, share)
            if preload:
                self._scheduler.preload(name)
            self._mover.plan()
            self._mover.call_off_starts()

    def dismiss(self, name: str) -> None:
        """Stop a model that runs on other machines, unless requests wait for it here."""
        if (pool := self._scheduler.pools.get(name)) and not pool.queue:
            self._scheduler.unload(name, "it runs elsewhere")
            self.assign(name, ON_DEMAND, False)

    async def load(self, name: str) -> None:
        if not self.has_handed_over():
            self._check_known(name)
            self._scheduler.forgive(name)
            if self._scheduler.pools[name].share.least:
                self._scheduler.preload(name)
            self._mover.plan_soon()
            for instance in self._scheduler.pools[name].instances.values():
                if instance.is_running and not instance.draining:
                    instance.last_used = self._loop.time()
                    return
        async with self.admitted(name):
            pass

    async def unload(self, name: str) -> None:
        await self._in_charge()
        self._check_known(name)
        leaving, began = self._scheduler.unload(name), self._loop.time()
        while True:
            if self._loop.time() - began >= self._config.drain and not self._site.is_paused:
                for instance in leaving:
                    self._scheduler.cut_short(instance, self._loop.time())
            self._mover.plan()
            self._mover.call_off_starts()
            if not any(each.tier or each.move for each in leaving):
                return
            await asyncio.sleep(_POLL_S)
            await self._in_charge()

    async def log(self, name: str, most_bytes: int = LOG_BYTES) -> str:
        self._check_known(name)
        model, site = self._config.models[name], self._site

        def read() -> str:
            paths = site.logs.of(model.file_name)
            keys = [model.api_key]
            parts = {path: logs.tail(path, most_bytes // len(paths), keys) for path in paths}
            if len(parts) < 2:
                return "".join(parts.values())
            return "\n".join(f"==> {path.name} <==\n{text}" for path, text in parts.items())

        return await blocking(read)

    def problems(self) -> list[str]:
        return [] if self.has_handed_over() else self._watchdog.problems()

    def unready(self) -> list[str]:
        return [
            name
            for name, pool in self._scheduler.pools.items()
            if pool.model.pin
            and pool.least
            and not any(each.tier == Tier.RUNNING for each in pool.instances.values())
        ]

    def status(self) -> list[dict[str, Any]]:
        return [status.describe(self.name, self._mover)]

    def view(self) -> placement.View:
        """Say what a router needs to know of this machine."""
        return placement.view(self._scheduler)

    async def _adopt(self) -> None:
        """Find the servers that are there already, and build the scheduler round them."""
        site, now = self._site, self._loop.time
        found = await adoption.adopt_all(site, self._cluster, bool(self._predecessor))
        self._host_ram = gpus.host_ram() + sum(one.outcome.host or 0 for one in found)
        models, totals = self._config.models.values(), [*map(gpus.total, site.gpus)]
        self._scheduler = Scheduler(models, totals, self._limits(), self._cluster)
        self._mover = Mover(site, self._scheduler, self._event)
        self._watchdog = Watchdog(self._mover)
        self._admissions = Admissions(self._mover, self._watchdog)
        for server, record, outcome, is_current in found:
            if server.record:
                numbers = tuple(site.uuids.index(one) for one in record.gpus if one in site.uuids)
                instance = self._scheduler.adopt(server.model, numbers, outcome, now(), is_current)
                self._mover.servers[instance] = server
            kind = "adopted" if server.record else "cleared"
            self._event(kind, model=record.model or None, pid=record.pid, state=outcome.tier.word)
        if self._predecessor:
            site.is_paused = True
            await self._predecessor.take_over(self._admissions)
            site.is_paused = False

    def _let_go(self) -> None:
        async def reap() -> None:
            while True:  # they are still our children, and a zombie keeps its pid on the GPU's list
                for server in self._mover.servers.values():
                    if server.child:
                        server.child.poll()
                await asyncio.sleep(_POLL_S)

        self._watchdog.close()
        self._mover.abandon()
        self._reaper = asyncio.create_task(reap())
        self._site.records.close()

    def _limits(self) -> Limits:
        config = self._config
        limits = Limits(
            headroom=config.headroom or gpus.headroom(self._site.gpus),
            host_ram=config.host_ram or self._host_ram,
            has_store=bool(config.store),
            turn=config.turn,
            max_queue=config.max_queue,
        )
        head_start = min(limits.head_start, _HEAD_START_SHARE * config.max_wait)
        return dataclasses.replace(limits, head_start=head_start)

    def _preload(self, unchanged: Collection[str]) -> None:
        for name, model in () if self._cluster else self._config.models.items():
            if name not in unchanged and (model.preload or whole_share(model).least):
                self._scheduler.preload(name)

    def _check_known(self, name: str) -> None:
        if name not in self._config.models:
            raise no_such_model(name)

    async def _in_charge(self) -> None:
        """Wait for a hand-over to end, and refuse if it went through."""
        while self._site.is_paused and not self.has_handed_over():
            await asyncio.sleep(_POLL_S)
        if self.has_handed_over():
            raise Rejected("draining", "Another gateway has just taken over. Ask again.", 1)

    def _event(self, kind: str, **fields: Any) -> None:
        self._emit({"event": kind, "node": self.name, **fields})

    def _notice(self, message: str) -> None:
        with suppress(RuntimeError):  # from a thread that has outlasted the event loop
            self._loop.call_soon_threadsafe(lambda: self._event("notice", message=message))
