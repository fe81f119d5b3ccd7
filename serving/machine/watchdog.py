"""Checks our accounts against the processes and the GPUs, twice a second."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from typing import Any

from ckptscope.checkpoint.host import killing
from ckptscope.errors import Error
from ckptscope.serving.machine import gpus, storage, swapping
from ckptscope.serving.machine.mover import Mover
from ckptscope.serving.machine.server import Server
from ckptscope.serving.machine.threads import blocking
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.memory import Reading
from ckptscope.serving.scheduling.state import Tier

_WATCH_S = 0.5
_PROBE_EVERY_S = 10.0
_PROBES_MISSED = 3
_TIMEOUTS_IN_A_ROW = 3
_SILENCE_S = 1.0  # of a server with requests, after which we ask whether somebody has locked it
_TEND_STORE_EVERY_S = 600.0
_STALE_S = 30.0


class Watchdog:
    """Asking a process where it is costs it a little, so that is done only when something hints at
    a change, and at each round of probes."""

    def __init__(self, mover: Mover) -> None:
        self._mover, self._site, self._loop = mover, mover.site, mover.loop
        self._checks: dict[object, asyncio.Task[None]] = {}  # under way, by what they are for
        self._missed: Counter[Server] = Counter()
        self._last: Reading | None = None
        self._observed_at = self._probed_at = self._tended_at = self._loop.time()
        self._looked_at: dict[Server, float] = {}
        self._trouble: str | None = None

    async def start(self) -> None:
        await self._observe()
        self._begin("rounds", self._run())

    def close(self) -> None:
        for task in self._checks.values():
            task.cancel()

    @property
    def is_still(self) -> bool:
        """Whether no check is under way that may move a server."""
        return not any(
            server.driving.locked() and not server.is_paused for server in self._looked_at
        )

    def problems(self) -> list[str]:
        found = []
        if (silent_s := self._loop.time() - self._observed_at) > _STALE_S:
            found.append(f"The GPUs could not be read for {silent_s:.0f} s.")
        if killing.remaining(dict(self._site.undying)):
            found.append("A server does not end, even by SIGKILL.")
        return found

    def timed_out(self, instance: Instance) -> None:
        """Find out whether a request that got nothing was only slow, or its server hangs."""
        if server := self._mover.servers.get(instance):
            server.timeouts += 1
            if ("timeout", server) not in self._checks:
                instance.in_flight += 1  # or it would be swapped out unjudged, and hang again
                self._begin(("timeout", server), self._judge_timeout(instance, server))

    def _begin(self, purpose: object, check: Coroutine[Any, Any, None]) -> None:
        if purpose in self._checks:
            return check.close()
        self._checks[purpose] = asyncio.create_task(check)
        self._checks[purpose].add_done_callback(lambda task: self._end(purpose, task))

    def _end(self, purpose: object, task: asyncio.Task[None]) -> None:
        del self._checks[purpose]
        if not task.cancelled() and (error := task.exception()):
            self._site.notice(f"A check of the servers failed: {error!r}")

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_S)
            if not self._site.is_paused:  # each on its own, so that one that hangs stops no other
                self._begin("servers", self._check_servers())
                self._begin("folder", self._keep_folder())
                self._begin("store", self._tend_store())
            self._begin("gpus", self._observe())

    async def _check_servers(self) -> None:
        now = self._loop.time()
        if is_round := now - self._probed_at >= _PROBE_EVERY_S:
            self._probed_at = now
            known = {*self._mover.servers.values()}
            self._missed = Counter({s: n for s, n in self._missed.items() if s in known})
            self._looked_at = {s: at for s, at in self._looked_at.items() if s in known}
        for instance, server in list(self._mover.servers.items()):
            if instance.move:
                continue
            if death := server.death():
                self._mover.condemn(instance, death)
                continue
            last_sign = max(server.heard_at, self._looked_at.get(server, 0))
            is_silent = instance.in_flight and now - last_sign > _SILENCE_S
            if is_silent or (is_round and server.cuda_pids):
                self._look(instance)
            if is_round and instance.tier == Tier.RUNNING:
                self._begin(("probe", server), self._probe(instance, server))

    async def _keep_folder(self) -> None:
        records = self._site.records
        await blocking(self._site.logs.trim)
        await blocking(records.flush)
        if records.trouble and not self._trouble:
            self._site.notice(
                f"Cannot keep the records in {records.folder} up to date: {records.trouble}. "
                "Models are still served, but could not be adopted if the gateway were killed now."
            )
        self._trouble = records.trouble

    async def _tend_store(self) -> None:
        if self._site.config.store and self._loop.time() - self._tended_at >= _TEND_STORE_EVERY_S:
            self._tended_at = self._loop.time()
            await blocking(storage.trim, self._site)

    async def _observe(self) -> None:
        scheduler = self._mover.scheduler
        epochs = list(scheduler.memory.epochs)
        if not (reading := await self._mover.read_gpus()):
            return
        self._observed_at = self._loop.time()
        for instance in self._stirred(reading):
            self._look(instance)
        self._last = reading
        scheduler.observe(reading, epochs, self._loop.time())
        self._mover.plan()

    def _stirred(self, reading: Reading) -> list[Instance]:
        """The instances whose memory has changed though we did not move them. Where NVML cannot
        tell them apart, those are all on a GPU whose free memory has."""
        last, found = self._last or reading, []
        is_told_apart = bool(reading.used or last.used)
        gpus_stirred = {
            gpu
            for gpu, (before, now) in enumerate(zip(last.free, reading.free, strict=True))
            if abs(now - before) > gpus.NOISE and not is_told_apart
        }
        for instance in self._mover.servers:
            used = reading.used.get(instance, 0)
            if instance.tier == Tier.RUNNING:
                is_odd = is_told_apart and used < (instance.measured or 0) - gpus.NOISE
            else:
                is_odd = (
                    abs(used - instance.gpu_bytes(instance.tier)) > gpus.NOISE and is_told_apart
                )
            if is_odd or not gpus_stirred.isdisjoint(instance.gpus):
                found.append(instance)
        return found

    def _look(self, instance: Instance) -> None:
        server = self._mover.servers[instance]
        if instance.gpus and not (instance.move or self._site.is_paused):
            self._looked_at[server] = self._loop.time()
            self._begin(("look", server), self._ask(instance, server))

    async def _ask(self, instance: Instance, server: Server) -> None:
        changes, before = instance.changes, instance.tier
        try:
            outcome = await blocking(swapping.look, server, bool(instance.in_flight))
        except (Error, OSError) as error:
            if isinstance(error, Error) and error.code == "ruined" and instance.changes == changes:
                self._mover.condemn(instance, str(error))
            return
        if outcome and outcome.tier != before and instance.changes == changes:
            self._mover.scheduler.found(instance, outcome, self._loop.time())
            tiers = {"from": before.word, "to": outcome.tier.word}
            self._mover.event("noticed", model=instance.name, replica=instance.number, **tiers)
            self._mover.plan()

    async def _probe(self, instance: Instance, server: Server) -> None:
        """A busy server may have no thread to spare for it, so then only a signal counts."""
        changes = instance.changes
        if is_frozen := server.is_frozen():
            why = f"The server of {instance.name} has been stopped by a signal."
        else:
            why = f"{instance.model.ready or 'The port'} of {instance.name} no longer gives 200."
            if instance.in_flight:
                return
        is_well = not is_frozen and await blocking(server.answers)
        if instance.changes != changes or (instance.in_flight and not is_frozen):
            return  # it had a reason not to answer
        self._missed[server] = 0 if is_well else self._missed[server] + 1
        if self._missed[server] >= _PROBES_MISSED:
            self._mover.condemn(instance, why + server.last_words())

    async def _judge_timeout(self, instance: Instance, server: Server) -> None:
        changes, heard_at = instance.changes, server.heard_at
        try:
            is_hung = server.timeouts >= _TIMEOUTS_IN_A_ROW or server.is_frozen()
            if not is_hung and instance.tier == Tier.RUNNING:
                is_hung = not await blocking(server.answers) and server.heard_at == heard_at
            if (is_hung or server.timeouts >= _TIMEOUTS_IN_A_ROW) and instance.changes == changes:
                why = f"The server of {instance.name} hangs: its requests get no answer."
                self._mover.condemn(instance, why + server.last_words())
        finally:
            self._mover.scheduler.leave(instance, None)
            self._mover.plan_soon()
