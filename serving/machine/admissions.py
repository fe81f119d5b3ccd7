"""Lets requests in to this machine's servers: waits for the scheduler's word, and gives leases."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from ckptscope.serving.exchange import UNREACHED, Rejected, asleep, for_clients, no_such_model
from ckptscope.serving.machine.lease import Lease
from ckptscope.serving.machine.mover import Mover
from ckptscope.serving.machine.watchdog import Watchdog
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.state import Refusal

Admit = Callable[[str, str | None, bool], Awaitable[Lease]]


class Admissions:
    """`leases` are those in force. After `redirect`, another gateway gives them."""

    def __init__(self, mover: Mover, watchdog: Watchdog) -> None:
        self._mover, self._watchdog = mover, watchdog
        self._scheduler, self._loop = mover.scheduler, mover.loop
        self.leases: set[Lease] = set()
        self._tickets: set[asyncio.Future[Instance | Refusal | None]] = set()
        self._elsewhere: Admit | None = None

    async def admit(self, name: str, conversation: str | None = None, wakes: bool = True) -> Lease:
        """Wait until the model can take a request. The caller must release the lease."""
        began = self._loop.time()
        lease = None if self._elsewhere else await self._admit_here(name, conversation, wakes)
        if not lease:
            assert self._elsewhere
            lease = await self._elsewhere(name, conversation, wakes)
        lease.waited_s = self._loop.time() - began
        return lease

    def hold(self, pid: int) -> Lease | None:
        """Give a lease for a request that another gateway has in flight at that server."""
        for instance, server in self._mover.servers.items():
            if server.record and server.record.pid == pid:
                instance.in_flight += 1
                return self._lease(instance, counts=True)
        return None

    def redirect(self, admit: Admit) -> None:
        """Send the waiting requests, and all later ones, to another gateway."""
        self._elsewhere = admit
        for ticket in self._tickets:
            if not ticket.done():
                ticket.set_result(None)

    async def _admit_here(self, name: str, conversation: str | None, wakes: bool) -> Lease | None:
        if name not in self._scheduler.pools:
            raise no_such_model(name)
        if not wakes:
            if not (instance := self._scheduler.visit(name)):
                raise asleep(name)
            return self._lease(instance, counts=False)
        ticket = self._loop.create_future()
        verdict = self._scheduler.arrive(name, ticket, self._loop.time(), conversation)
        if not verdict or self._scheduler.pools[name].share.most > 1:
            self._mover.plan_soon()
        verdict = verdict or await self._await_verdict(name, ticket)
        if isinstance(verdict, Refusal):
            raise Rejected(verdict.code, for_clients(verdict.message), verdict.retry_after)
        # If a hand-over came between the verdict and now, the next gateway knows nothing of it.
        return self._lease(verdict, counts=True) if verdict and not self._elsewhere else None

    async def _await_verdict(
        self, name: str, ticket: asyncio.Future[Instance | Refusal | None]
    ) -> Instance | Refusal | None:
        patience_s, pool = self._mover.site.config.max_wait, self._scheduler.pools[name]
        self._tickets.add(ticket)
        try:
            await asyncio.wait([ticket], timeout=patience_s if patience_s < math.inf else None)
        except asyncio.CancelledError:
            if ticket.done() and isinstance(instance := ticket.result(), Instance):
                self._scheduler.leave(instance, self._loop.time())
                self._mover.plan_soon()
            raise
        finally:
            self._tickets.remove(ticket)
            if not ticket.done():
                self._scheduler.withdraw(name, ticket)
                self._mover.plan_soon()
        if ticket.done():
            return ticket.result()
        why = pool.error or "Other models or programs have the GPU, or all its places are taken."
        return Refusal("timeout", f"{name} was not ready within {patience_s:g} s. {why}")

    def _lease(self, instance: Instance, counts: bool) -> Lease:
        server = self._mover.servers.get(instance)
        if not (server and (record := server.record)):
            self._scheduler.leave(instance, None)
            raise Rejected(UNREACHED, f"The server of {instance.name} has just ended.", 1)

        def on_answer() -> None:
            server.heard_at = self._loop.time()
            if counts:
                server.timeouts = 0

        if instance.in_flight == 1:  # its silence begins now
            server.heard_at = self._loop.time()

        def release(timed_out: bool) -> None:
            self.leases.discard(lease)
            self._scheduler.leave(instance, self._loop.time() if counts else None)
            if timed_out and self._mover.servers.get(instance) is server:
                self._watchdog.timed_out(instance)
            self._mover.plan_soon()

        address = record.pid, record.port, record.key
        lease = Lease(instance.name, *address, instance.model.timeout, release, on_answer)
        self.leases.add(lease)
        return lease
