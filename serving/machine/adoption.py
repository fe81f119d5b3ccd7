"""Taking in the servers that were there before this gateway: after a kill, or in a hand-over."""

import asyncio
from typing import NamedTuple

from ckptscope.serving.config import Model
from ckptscope.serving.machine import leftovers, moves, ports, stopping
from ckptscope.serving.machine.records import ServerRecord
from ckptscope.serving.machine.server import Server
from ckptscope.serving.machine.site import Site
from ckptscope.serving.machine.threads import blocking
from ckptscope.serving.scheduling.state import Outcome, Tier

_PATIENCE_S = 30.0  # in a hand-over, in which no server is in the middle of a move of ours


class Found(NamedTuple):
    """One that is still there with the outcome of a stop is starting."""

    server: Server
    record: ServerRecord
    outcome: Outcome
    is_current: bool  # its model has the same settings as when it started


async def adopt_all(site: Site, shared: bool, is_hand_over: bool) -> list[Found]:
    """Find them and their tiers. Those of no use are stopped, unless they may have requests."""
    left = await blocking(leftovers.find, site.records, site.logs, site.uuids, shared)
    found = await asyncio.gather(*(_adopt(site, record, is_hand_over) for record in left))
    return sorted(found, key=lambda one: -one.outcome.tier)


async def _adopt(site: Site, record: ServerRecord, is_hand_over: bool) -> Found:
    model = site.config.models.get(record.model)
    is_ours = {*record.gpus} <= {*site.uuids}
    is_current = bool(model and model.fingerprint == record.fingerprint and is_ours)
    if not (model and is_current):
        model = Model(record.model, (), stop_timeout=record.stop_timeout)
    server = Server(model, site, record)
    ports.keep(record.port)
    site.servers[server] = None
    if is_hand_over and record.model and not record.ready and record.is_alive:
        return Found(server, record, Outcome(Tier.STOPPED), is_current)
    is_of_use = is_current or (is_hand_over and record.model)
    try:
        async with asyncio.timeout(_PATIENCE_S if is_hand_over else model.start_timeout):
            outcome = await blocking(moves.adopt, server, bool(is_of_use))
    except TimeoutError:  # as when the restore that the last gateway was killed in never returns
        await blocking(stopping.kill, server)
        outcome = Outcome(Tier.STOPPED)
    return Found(server, record, outcome, is_current)
