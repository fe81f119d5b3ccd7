"""One machine's models: the scheduler, given a clock, real servers and real requests."""

import asyncio
import math
import socket
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeVar

import aiohttp

from ckptscope.checkpoint.host import nvml
from ckptscope.serving.config import Config
from ckptscope.serving.exchange import UNREACHED, Call, Emit, Rejected, Reply
from ckptscope.serving.machine import gpus, process, snapshots
from ckptscope.serving.machine.records import Record, Records
from ckptscope.serving.machine.server import Server
from ckptscope.serving.machine.upstream import Connections
from ckptscope.serving.scheduling import placement
from ckptscope.serving.scheduling.planner import Limits
from ckptscope.serving.scheduling.scheduler import Scheduler
from ckptscope.serving.scheduling.state import Move, Outcome, Refusal, Tenant, Tier

T = TypeVar("T")

_WATCH_S = 0.5
_PROBE_EVERY_S = 10.0
_PROBES_MISSED = 3
_SWEEP_EVERY_S = 600.0
_THREADS = 256  # made only as needed; a start keeps one for as long as it takes


class Node:
    """A backend that runs the models here. In a `cluster`, preloading is left to its router."""

    def __init__(self, config: Config, emit: Emit, cluster: bool = False) -> None:
        self.name = socket.gethostname()
        self._config, self._emit, self._cluster = config, emit, cluster
        self._closing = threading.Event()
        self._threads = ThreadPoolExecutor(_THREADS, "serve")
        self._held = ExitStack()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._missed: dict[str, int] = {}

    async def open(self) -> None:
        config = self._config
        self._loop = asyncio.get_running_loop()
        self._records = Records(config.path, shared=self._cluster)
        self._held.callback(self._records.close)
        self._held.enter_context(nvml.kept_open())
        self._gpus = gpus.visible()
        uuids = [gpu.uuid for gpu in self._gpus]
        self._servers = {
            name: Server(model, self._records, uuids, config.store, self._closing, self._notice)
            for name, model in config.models.items()
        }
        left = self._records.left_behind()
        found = await asyncio.gather(*(self._blocking(self._adopt, record) for record in left))
        limits = Limits(
            headroom=config.headroom or gpus.headroom(self._gpus),
            host_ram=config.host_ram or gpus.host_ram() + sum(one.host or 0 for one in found),
            has_store=bool(config.store),
            turn=config.turn,
            max_queue=config.max_queue,
        )
        totals = [gpus.total(gpu) for gpu in self._gpus]
        self.scheduler = Scheduler(config.models.values(), totals, limits)
        for record, outcome in zip(left, found, strict=True):
            if kept := outcome.tier > Tier.STOPPED:
                numbers = tuple(map(uuids.index, record.gpus))
                self.scheduler.adopt(record.model, numbers, outcome, self._loop.time())
            kind = "adopted" if kept else "cleared"
            self._event(kind, model=record.model, pid=record.pid, state=outcome.tier.word)
        if not self._gpus:
            self._notice(
                f"No NVIDIA GPU was found on {self.name}, so nothing is being swapped. "
                "Servers start on demand, and stop when their ttl is over."
            )
        self._connections = Connections()
        await self._observe()
        self._watcher = asyncio.create_task(self._watch())
        for name, model in config.models.items():
            if model.starts_unasked and not self._cluster:
                self.preload(name)

    async def close(self) -> None:
        self._closing.set()
        self._watcher.cancel()
        await self._connections.close()
        await asyncio.gather(*self._tasks)
        await asyncio.gather(*(self._blocking(s.stop) for s in self._servers.values() if s.record))
        self._threads.shutdown(wait=False)
        self._held.close()

    def preload(self, name: str) -> None:
        """Start the model without a request."""
        self.scheduler.preload(name)
        self._plan()

    def dismiss(self, name: str) -> None:
        """Stop the model, if it is idle."""
        self.scheduler.dismiss(name, self._loop.time())
        self._plan()

    @asynccontextmanager
    async def exchange(self, name: str, call: Call) -> AsyncIterator[Reply]:
        async with self.admitted(name) as waited_s, self.sent(name, call, waited_s) as reply:
            yield reply

    @asynccontextmanager
    async def admitted(self, name: str) -> AsyncIterator[float]:
        """Keep the model running during the block, which is given the seconds that it waited."""
        began, ticket = self._loop.time(), self._loop.create_future()
        if (verdict := self.scheduler.arrive(name, ticket, began)) is False:
            self._plan()
        else:
            ticket.set_result(verdict)
        try:
            if not ticket.done():
                patience_s = self._config.max_wait
                await asyncio.wait([ticket], timeout=patience_s if patience_s < math.inf else None)
            if not ticket.done():
                why = self.scheduler.tenants[name].error or "Other models or programs have the GPU."
                raise Rejected("timeout", f"{name} was not ready within {patience_s:g} s. {why}", 1)
            if isinstance(refusal := ticket.result(), Refusal):
                raise Rejected(*refusal)
            yield self._loop.time() - began
        finally:
            if not ticket.done():
                self.scheduler.withdraw(name, ticket)
            elif ticket.result() is True:
                self.scheduler.leave(name, self._loop.time())
            self._plan()

    @asynccontextmanager
    async def sent(self, name: str, call: Call, waited_s: float) -> AsyncIterator[Reply]:
        """Send the call to a model that has admitted it. Leaving the block hangs up."""
        if not (record := self._servers[name].record):
            raise Rejected(UNREACHED, f"The server of {name} has just ended.", 1)

        def broken(error: Exception) -> Rejected:
            return Rejected("bad_gateway", f"The server of {name} broke off: {error}")

        async def read() -> bytes:
            try:
                return await response.content.readany()
            except (aiohttp.ClientError, OSError) as error:
                raise broken(error) from None

        try:
            response = await self._connections.send(record.port, call)
        except aiohttp.ClientConnectorError as error:
            await asyncio.sleep(_WATCH_S)  # if it has died, that is known by then
            raise Rejected(UNREACHED, f"Cannot reach the server of {name}: {error}", 1) from None
        except (aiohttp.ClientError, OSError) as error:
            raise broken(error) from None
        try:
            yield Reply(response.status, list(response.headers.items()), read, waited_s)
        finally:
            response.close()

    def status(self) -> list[dict[str, Any]]:
        scheduler = self.scheduler
        cards = zip(self._gpus, scheduler.totals, scheduler.capacity, strict=True)
        known = [t for t in scheduler.tenants.values() if t.error or t.queue or t in scheduler.live]
        node = {
            "name": self.name,
            "gpus": [
                {"name": gpu.name, "uuid": gpu.uuid, "total_bytes": total, "usable_bytes": usable}
                for gpu, total, usable in cards
            ],
            "host_ram_bytes": scheduler.limits.host_ram,
            "models": {tenant.name: self._describe(tenant) for tenant in known},
        }
        return [node]

    def view(self) -> placement.View:
        """Say what a router needs to know of this machine."""
        return placement.view(self.scheduler)

    def _describe(self, tenant: Tenant) -> dict[str, Any]:
        record = self._servers[tenant.name].record
        return {
            "state": tenant.tier.word,
            "moving_to": tenant.heading.word if tenant.heading != tenant.tier else None,
            "draining": tenant.draining,
            "copying": bool(tenant.move and tenant.move.keep_copy),
            "gpus": list(tenant.gpus),
            "gpu_bytes": tenant.gpu_bytes(max(tenant.tier, tenant.heading)) if tenant.gpus else 0,
            "host_bytes": tenant.host,
            "in_flight": tenant.in_flight,
            "waiting": len(tenant.queue),
            "pid": record.pid if record else None,
            "port": record.port if record else None,
            "error": tenant.error,
        }

    def _event(self, kind: str, **fields: Any) -> None:
        self._emit({"event": kind, "node": self.name, **fields})

    def _notice(self, message: str) -> None:
        self._loop.call_soon_threadsafe(lambda: self._event("notice", message=message))

    async def _blocking(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self._loop.run_in_executor(self._threads, function, *arguments)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _adopt(self, record: Record) -> Outcome:
        if server := self._servers.get(record.model):
            return server.adopt(record)
        process.end(record, 0)
        self._records.remove(record)
        return Outcome(Tier.STOPPED)

    def _plan(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._closing.is_set():
            return
        plan = self.scheduler.plan(self._loop.time())
        for ticket, verdict in (*((ticket, True) for ticket in plan.admitted), *plan.refused):
            assert isinstance(ticket, asyncio.Future)
            ticket.set_result(verdict)
        for move in plan.moves:
            self._spawn(self._carry_out(move))
        if plan.wake_at < math.inf:
            self._timer = self._loop.call_at(plan.wake_at, self._plan)

    async def _carry_out(self, move: Move) -> None:
        server, tenant = self._servers[move.model], self.scheduler.tenants[move.model]
        began = self._loop.time()
        try:
            outcome = await self._blocking(server.carry_out, move)
        except Exception as error:  # a fault of ours must not leave the model moving for ever
            await self._blocking(server.stop)
            outcome = Outcome(Tier.STOPPED, error=f"Cannot move {move.model}: {error!r}")
        now = self._loop.time()
        waited_s = now - next(iter(tenant.queue.values())) if tenant.queue else None
        self.scheduler.finished(move.model, outcome, now)
        self._missed.pop(move.model, None)
        self._event(
            "chore" if move.source == move.target else "swap",
            model=move.model,
            **{"from": move.source.word, "to": outcome.tier.word},
            why=move.why,
            seconds=round(now - began, 4),
            steps={step: round(seconds, 4) for step, seconds in server.steps.items()},
            waited_s=round(waited_s, 4) if waited_s and move.target == Tier.RUNNING else None,
            error=outcome.error,
        )
        self._plan()

    async def _observe(self) -> None:
        epochs = list(self.scheduler.epochs)
        records = (self._servers[tenant.name].record for tenant in self.scheduler.live)
        names = {record.pid: record.model for record in records if record}

        def read() -> tuple[list[nvml.Gpu], dict[int, int]]:
            for name in names.values():
                process.trim_log(self._servers[name].log)
            cards = gpus.visible()
            return cards, gpus.used_by(names, cards)

        cards, used = await self._blocking(read)
        if [gpu.uuid for gpu in cards] == [gpu.uuid for gpu in self._gpus]:
            free = [gpu.free_bytes or 0 for gpu in cards]
            self.scheduler.observe(free, {names[pid]: used[pid] for pid in used}, epochs)

    async def _watch(self) -> None:
        """Notice servers that have died or hang, and changes in the GPUs' memory."""
        probed_at = swept_at = self._loop.time()
        while True:
            await asyncio.sleep(_WATCH_S)
            if self._config.store and self._loop.time() - swept_at >= _SWEEP_EVERY_S:
                swept_at = self._loop.time()
                self._spawn(self._blocking(snapshots.sweep, self._config.store))
            if probing := self._loop.time() - probed_at >= _PROBE_EVERY_S:
                probed_at = self._loop.time()
            for tenant in [tenant for tenant in self.scheduler.live if not tenant.move]:
                if death := self._servers[tenant.name].death():
                    self._condemn(tenant, death)
                elif probing and tenant.tier == Tier.RUNNING and not tenant.in_flight:
                    self._spawn(self._probe(tenant))
            await self._observe()
            self._plan()

    async def _probe(self, tenant: Tenant) -> None:
        moved_at = tenant.moving_since
        answered = await self._blocking(self._servers[tenant.name].answers)
        if tenant.move or tenant.moving_since != moved_at or tenant.in_flight:
            return  # it had a reason not to answer
        self._missed[tenant.name] = 0 if answered else self._missed.get(tenant.name, 0) + 1
        if self._missed[tenant.name] >= _PROBES_MISSED:
            self._condemn(tenant, f"{tenant.model.ready} of {tenant.name} no longer gives 200.")

    def _condemn(self, tenant: Tenant, why: str) -> None:
        """Clear away what is left of a server. Only then is its room free, and can it restart."""
        if self._closing.is_set():
            return
        self.scheduler.condemn(tenant.name, why, self._loop.time())
        self._event("crash", model=tenant.name, error=why)
        self._plan()
