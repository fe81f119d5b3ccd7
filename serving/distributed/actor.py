"""The Ray actor that runs one machine's scheduler and servers.

A request is three kinds of call: `admit`, `send`, and `read` until the body ends. The router asks
for each part, so a slow client slows the server and fills no buffer on the way.
"""

import asyncio
import json
import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ckptscope.errors import Error
from ckptscope.serving.config import Config
from ckptscope.serving.exchange import Call, Event, Headers, Rejected, Reply
from ckptscope.serving.machine.lease import Lease
from ckptscope.serving.machine.node import HERE, Node
from ckptscope.serving.scheduling.placement import View
from ckptscope.serving.scheduling.state import Share

T = TypeVar("T")

_NEWS_EVERY_S = 0.5
_EVENTS_KEPT = 10_000
_DEVICES = "CUDA_VISIBLE_DEVICES"


class News(NamedTuple):
    events: list[Event]
    status: dict[str, Any]
    view: View
    problems: list[str]
    guests: int
    is_orphaned: bool


@dataclass
class _Request:
    held: AsyncExitStack = field(default_factory=AsyncExitStack)
    step: asyncio.Future[Any] | None = None
    lease: Lease | None = None
    reply: Reply | None = None


class Reservation:
    """An actor that only keeps Ray from giving a node's GPUs to others."""


async def _or_rejected(work: Awaitable[T]) -> T | Rejected:
    try:
        return await work
    except Rejected as rejected:
        return Rejected(*rejected.args)


class NodeActor:
    """Expected failures are returned, not raised, since Ray would wrap them in a traceback."""

    def __init__(self, config: Config, name: str) -> None:
        self._events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self._has_news = asyncio.Event()
        self._node = Node(config, self._emit, cluster=True)
        self._node.name = name
        self._requests: dict[int, _Request] = {}
        self._overtaken: set[int] = set()  # Ray keeps no order, so an `end` may come first

    async def open(self, directions: str | None = None) -> str | None:
        """Get ready, taking over from the actor that gave the `directions`, or say why not."""
        predecessor = None
        if directions:
            address, devices = json.loads(directions)
            predecessor = {HERE: address}
            os.environ.pop(_DEVICES, None)  # Ray has given us no GPU, as the other has them all
            os.environ.update({} if devices is None else {_DEVICES: devices})
        try:
            await self._node.open(predecessor)
        except Error as error:
            return str(error)
        self._has_news.set()
        return None

    async def close(self) -> None:
        await self._node.close()

    async def hurry(self) -> None:
        self._node.hurry()

    async def offer(self) -> str:
        return json.dumps([(await self._node.offer())[HERE], os.environ.get(_DEVICES)])

    async def news(self) -> News:
        """Return what has happened since the last call: at once if anything has, or else soon."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), _NEWS_EVERY_S)
        self._has_news.clear()
        events, node = [self._events.popleft() for _ in range(len(self._events))], self._node
        health = node.problems(), node.guests(), node.is_orphaned()
        return News(events, node.status()[0], node.view(), *health)

    async def reload(self, config: Config) -> Rejected | None:
        return await _or_rejected(self._node.reload(config))

    async def assign(self, model: str, share: Share, preload: bool) -> None:
        self._node.assign(model, share, preload)

    async def dismiss(self, model: str) -> None:
        self._node.dismiss(model)

    async def load(self, model: str) -> Rejected | None:
        return await _or_rejected(self._node.load(model))

    async def unload(self, model: str) -> Rejected | None:
        return await _or_rejected(self._node.unload(model))

    async def log(self, model: str, most_bytes: int) -> str | Rejected:
        return await _or_rejected(self._node.log(model, most_bytes))

    async def admit(
        self, number: int, model: str, conversation: str | None = None, wakes: bool = True
    ) -> Rejected | None:
        """Wait for the model, and keep it running until `end`."""

        async def admit(request: _Request) -> None:
            admitted = self._node.admitted(model, conversation, wakes)
            request.lease = await request.held.enter_async_context(admitted)

        if number in self._overtaken:
            self._overtaken.remove(number)
        else:
            self._requests[number] = _Request()
        return await self._step(number, admit)

    async def send(self, number: int, call: Call) -> tuple[int, Headers, int] | Rejected:
        """Send the call, and return the answer's status and headers, and the server's port."""

        async def send(request: _Request) -> tuple[int, Headers, int]:
            assert request.lease
            sent = self._node.sent(request.lease, call)
            reply = request.reply = await request.held.enter_async_context(sent)
            return reply.status, reply.headers, reply.port

        return await self._step(number, send)

    async def read(self, number: int) -> bytes | Rejected:
        """Return the next part of the answer's body, or nothing at its end."""

        def read(request: _Request) -> Awaitable[bytes]:
            assert request.reply
            return request.reply.read()

        return await self._step(number, read)

    async def end(self, number: int) -> None:
        """Let go of a request, at whatever stage it is."""
        if not (request := self._requests.pop(number, None)):
            self._overtaken.add(number)
            return
        if request.step and request.step.cancel():
            await asyncio.wait([request.step])
        await request.held.aclose()

    def _emit(self, event: Event) -> None:
        self._events.append(event)
        self._has_news.set()

    async def _step(self, number: int, work: Callable[[_Request], Awaitable[T]]) -> T | Rejected:
        if request := self._requests.get(number):
            request.step = step = asyncio.ensure_future(work(request))
            await asyncio.wait([step])
            if not step.cancelled():
                return await _or_rejected(step)
        return Rejected("unavailable", "The request was withdrawn.")
