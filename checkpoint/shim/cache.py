"""Ask a program to empty its cache, so that the next suspend neither moves nor keeps it.

The program marks that memory as dead, and takes the marks back before it uses it again. So a
request that reaches it in between costs time, and never an answer.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.shim import channel, orders

PLUGIN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "plugin")


def with_plugin(environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which vLLM and SGLang find the plugin that takes our requests."""
    others = environment.get("PYTHONPATH")
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, (others, PLUGIN)))}


def drop(clients: Sequence[Client]) -> None:
    """Raise `Refused` unless at least one of the processes has emptied its cache."""
    reasons, dropped = [], False
    for client in clients:
        if not (shim := channel.ask_by(client)) or not shim.direct.takes_drops:
            continue
        try:
            channel.ask_by(client, orders.DROP_CACHE)
            dropped = True
        except channel.OrderFailed as failure:
            reasons.append(failure.why)
    if not dropped:
        why = reasons[0] if reasons else "it was not started with the cache plugin"
        pids = [client.pid for client in clients]
        raise Refused(f"The cache of {', '.join(map(str, pids))} is kept: {why}.", pids=pids)
