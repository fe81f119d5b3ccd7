"""Gives the scheduler a clock, and carries out its moves on real servers, each by its deadline."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from ckptscope.checkpoint.coordination import guardian
from ckptscope.checkpoint.host import nvml
from ckptscope.serving.machine import gpus, moves, stopping
from ckptscope.serving.machine.server import Server
from ckptscope.serving.machine.site import Site
from ckptscope.serving.machine.threads import blocking
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.memory import Reading
from ckptscope.serving.scheduling.scheduler import Scheduler
from ckptscope.serving.scheduling.state import Move, Outcome, Tier

_CHECK_S = 0.25
_LAST_MOVE_S = 5.0  # that a move under way has left once the gateway is closing
_UNBLOCKED_S = 2.0  # for a stuck thread to return once its server is dead
_MEMORY_LAG_S = 10.0
_SPARE_GUARDIANS = 3  # for a server that comes and two that make room
_RESTOCK_AFTER_S = 0.05  # so that the request which waited for the move goes first


class Failure(NamedTuple):
    """The last thing that went wrong with a model."""

    time: float
    message: str
    last_lines: list[str]


class Mover:
    """`event` takes a kind of event and its fields."""

    def __init__(self, site: Site, scheduler: Scheduler, event: Callable[..., None]) -> None:
        self.site, self.scheduler, self.event = site, scheduler, event
        self.servers: dict[Instance, Server] = {}
        self.failures: dict[str, Failure] = {}
        self.loop = asyncio.get_running_loop()
        self._tasks: dict[asyncio.Task[None], Instance] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._is_due = self._is_abandoned = False
        self._closed_at = math.inf

    def plan_soon(self) -> None:
        """Plan once for everything that happens in this turn of the event loop."""
        if not self._is_due:
            self._is_due = True
            self.loop.call_soon(self.plan)

    def plan(self) -> None:
        self._is_due = False
        if self.site.closing.is_set() or self._is_abandoned:
            return
        plan = self.scheduler.plan(self.loop.time(), moves=not self.site.is_paused)
        for ticket, verdict in (*plan.admitted, *plan.refused):
            assert isinstance(ticket, asyncio.Future)
            ticket.set_result(verdict)
        for move in plan.moves:
            self._spawn(move.instance, self._carry_out(move))
        if plan.wake_at < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self.loop.call_at(plan.wake_at, self._wake)

    def condemn(self, instance: Instance, why: str) -> None:
        """Clear away what is left of a server. Only then is its room free, and can it restart."""
        if instance.move or not instance.tier or self.site.closing.is_set() or self.site.is_paused:
            return
        self.scheduler.condemn(instance, why, self.loop.time())
        self._note_failure(instance, why)
        self.event("crash", model=instance.name, replica=instance.number, error=why)
        self.plan()

    def call_off_starts(self) -> None:
        """End the starts of instances that have been retired."""
        for instance in self._tasks.values():
            if instance.retiring and not instance.tier and (server := self.servers.get(instance)):
                server.unwanted.set()

    @property
    def is_still(self) -> bool:
        """Whether nothing moves but starts that only wait for their servers."""
        busy = (self.servers.get(instance) for instance in self._tasks.values())
        return all(server and server.is_paused for server in busy)

    async def read_gpus(self) -> Reading | None:
        """Return what the GPUs hold now. An instance that moves meanwhile is left out."""
        still = {
            s: (each, each.changes)
            for each, s in self.servers.items()
            if each.gpus and not each.move
        }

        def read() -> tuple[list[int], dict[Server, int]]:
            by_uuid = {gpu.uuid: gpu for gpu in nvml.gpus() if gpu.free_bytes is not None}
            cards = [by_uuid[uuid] for uuid in self.site.uuids if uuid in by_uuid]
            return [gpu.free_bytes or 0 for gpu in cards], gpus.used_by(still, cards)

        free, used = await blocking(read)
        if len(free) < len(self.site.gpus):
            return None
        kept = (server for server in used if still[server][0].changes == still[server][1])
        return Reading(free, {still[server][0]: used[server] for server in kept})

    async def close(self) -> None:
        """Let the moves under way end, or end them, and stop every server."""
        self.site.closing.set()
        self._closed_at = time.monotonic()
        await asyncio.gather(*self._tasks)
        await asyncio.gather(*map(self._stop, list(self.site.servers)))
        self.restock()

    def abandon(self) -> None:
        """Leave the servers as they are, for the gateway that has taken them over."""
        self._is_abandoned = True
        for task in self._tasks:
            task.cancel()
        self.restock()

    def restock(self) -> None:
        """Have guardians ready, so that no process is started between a request and its swap."""
        is_over = self.site.closing.is_set() or self._is_abandoned
        may_swap = self.site.gpus and self.servers and not is_over
        guardian.keep_ready(_SPARE_GUARDIANS if may_swap else 0)

    def _wake(self) -> None:
        self._timer = None
        self.plan()

    def _spawn(self, instance: Instance, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = instance
        task.add_done_callback(self._tasks.pop)

    def _note_failure(self, instance: Instance, why: str) -> None:
        lines = self.servers[instance].last_lines if instance in self.servers else []
        self.failures[instance.name] = Failure(round(time.time(), 3), why, lines)

    async def _stop(self, server: Server) -> None:
        server.allow(_LAST_MOVE_S + server.model.stop_timeout)
        await self._in_time(server, blocking(stopping.stop, server))

    def _overdue(self, server: Server) -> str | None:
        """Why its move may not go on, if it may not. A stop keeps its time unless we must hurry."""
        now, is_hurried = time.monotonic(), self.site.hurrying.is_set()
        if now > server.deadline:
            return f"It did not finish within {server.allowed_s:g} s, so it was killed."
        if server.is_stopping:
            is_late = is_hurried and now > self._closed_at + _LAST_MOVE_S
        else:
            is_late = now > self._closed_at + (0 if is_hurried else _LAST_MOVE_S)
        return "The gateway is stopping." if is_late else None

    async def _in_time(self, server: Server, work: asyncio.Future[Outcome]) -> Outcome:
        """Return the work's outcome. If it is overdue or breaks, the server is killed."""
        why = None
        while not why:
            await asyncio.wait([work], timeout=_CHECK_S)
            if work.done() and not work.exception():
                return work.result()
            # A fault of ours must not leave the model moving for ever either.
            why = repr(work.exception()) if work.done() else self._overdue(server)
        await blocking(stopping.kill, server)
        await asyncio.wait([work], timeout=_UNBLOCKED_S)
        work.add_done_callback(lambda done: done.cancelled() or done.exception())
        return Outcome(Tier.STOPPED, error=f"Cannot move {server.model.name}: {why}")

    async def _carry_out(self, move: Move) -> None:
        instance, began = move.instance, self.loop.time()
        if not (server := self.servers.get(instance)):
            server = self.servers[instance] = Server(instance.model, self.site)
        server.model = instance.model
        server.allow(moves.allowance(move))
        work = blocking(moves.carry_out, server, move)
        outcome = await self._in_time(server, work)
        if outcome.error and instance.retiring and move.source == Tier.STOPPED:
            outcome = outcome._replace(error=None)
        if outcome.error:
            self._note_failure(instance, outcome.error)
        if outcome.tier == Tier.STOPPED:
            await self._await_memory(instance)
            del self.servers[instance]
        now = self.loop.time()
        waited_s = now - instance.pool.oldest if move.target == Tier.RUNNING else 0
        self.scheduler.finished(instance, outcome, now)
        self.event(
            "chore" if move.is_chore else "swap",
            model=move.model,
            replica=instance.number,
            **{"from": move.source.word, "to": outcome.tier.word},
            why=move.why,
            seconds=round(now - began, 4),
            steps={step: round(seconds, 4) for step, seconds in list(server.steps.items())},
            bytes=server.moved,
            waited_s=round(waited_s, 4) if waited_s > 0 else None,
            error=outcome.error,
        )
        self.plan()
        self.loop.call_later(_RESTOCK_AFTER_S, self.restock)

    async def _await_memory(self, instance: Instance) -> None:
        """A GPU gives a process's memory back some time after its end. Until then, the next server
        would not fit, or others would be sent away for room that is about to come."""
        held = instance.gpu_bytes(max(instance.tier, instance.heading))
        held, memory = min(held, instance.measured or held), self.scheduler.memory
        deadline = self.loop.time() + _MEMORY_LAG_S
        while held and instance.gpus and not self.site.closing.is_set():
            try:
                async with asyncio.timeout(_MEMORY_LAG_S):
                    reading = await self.read_gpus()
            except TimeoutError:
                return
            left = memory.left_by_others(reading, instance) if reading else memory.totals
            short = [gpu for gpu in instance.gpus if left[gpu] < memory.capacity[gpu] - held // 4]
            if not short or self.loop.time() > deadline:
                for gpu in short:
                    memory.capacity[gpu] = left[gpu]
                return
            await asyncio.sleep(0.02)
