"""Say where a process stands within a second, even in the middle of a step.

The driver answers no query during a step. A ckptscope client announces its steps on the hold, so
those are known by name. Anybody else's show only as a service thread that does not answer.
"""

from __future__ import annotations

import time
from contextlib import closing

from ckptscope.checkpoint.coordination.hold import Hold
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import Overdue
from ckptscope.checkpoint.host.cheap_typing import NamedTuple
from ckptscope.checkpoint.shim import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.checkpoint.shim.status import ShimStatus

PATIENCE_S = 0.4


class Glance(NamedTuple):
    state: State
    shim: ShimStatus | None  # None also while the state is passing


def _look(client: Client, with_shim: bool, linger_s: float) -> Glance:
    began = time.monotonic()
    client.check_same_process()
    with closing(Hold.open(client.pid)) as hold:
        while activity := hold.activity():
            if time.monotonic() - began >= linger_s:
                return Glance(activity, None)
            time.sleep(0.005)
        try:
            give_up = client.when_busy(time.monotonic() + PATIENCE_S)
            found = client.state(give_up)
            if not with_shim and found != State.LOCKED and found != State.CHECKPOINTED:
                return Glance(found, None)
            shim = channel.ask_by(client, give_up=give_up)
            return Glance(channel.refined(found, shim), shim)
        except Overdue:
            return Glance(hold.activity() or State.BUSY, None)


def glance(client: Client, linger_s: float = 0.2) -> Glance:
    """Return the state and the shim's status. A step that ends within `linger_s` is waited for."""
    return _look(client, True, linger_s)


def state(client: Client) -> State:
    """Return the state alone, which is quicker."""
    return _look(client, False, 0.2).state
