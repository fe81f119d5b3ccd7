"""The router's queue for a model that has several replicas."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

from ckptscope.serving.config import Model
from ckptscope.serving.exchange import UNREACHED, Rejected
from ckptscope.serving.scheduling.placement import Placement
from ckptscope.serving.scheduling.spread import Spread
from ckptscope.serving.scheduling.state import Share


class Replicated:
    """`assign` tells a machine its share, where None is no replica at all."""

    def __init__(
        self, model: Model, placement: Placement, assign: Callable[[str, str, Share | None], None]
    ) -> None:
        self.spread = Spread(model, placement)
        self.shares: dict[str, Share] = {}  # as the machines were last told
        self._assign = assign
        self._queue: OrderedDict[asyncio.Future[str | None], str | None] = OrderedDict()
        for node in placement.views:
            self.spread.take_in(node, time.monotonic())

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def balance(self, at_least: int = 0) -> None:
        """Tell the machines whose shares have changed, and let in whom there is a place for."""
        before, name = self.shares, self.spread.model.name
        self.shares = self.spread.shares(self.waiting, time.monotonic(), at_least)
        for node in before.keys() | self.shares.keys():
            if before.get(node) != self.shares.get(node):
                self._assign(node, name, self.shares.get(node))
        while self._queue:
            ticket, conversation = next(iter(self._queue.items()))
            if not (chosen := self.spread.admit(conversation)):
                break
            del self._queue[ticket]
            ticket.set_result(chosen)

    async def enter(self, conversation: str | None) -> str:
        """Wait for a place, and return its machine. The caller must `leave` it."""
        ticket: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._queue[ticket], self.spread.unloaded = conversation, False
        try:
            self.balance()
            await asyncio.wait([ticket])
        except asyncio.CancelledError:
            self._queue.pop(ticket, None)
            if ticket.done() and (node := ticket.result()):
                self.leave(node)
            raise
        if not (node := ticket.result()):
            raise Rejected(UNREACHED, f"The settings of {self.spread.model.name} have changed.", 1)
        return node

    def leave(self, node: str) -> None:
        self.spread.open[node] -= 1
        if self._queue:
            self.balance()

    def dissolve(self) -> None:
        """Have the waiting requests asked for anew: the model is gone, or has one replica now."""
        while self._queue:
            self._queue.popitem()[0].set_result(None)
