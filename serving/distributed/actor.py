"""The Ray actor that runs one machine's scheduler and servers.

A request is three kinds of call: `admit`, `send`, and `read` until the body ends. The router asks
for each part, so a slow client slows the server and fills no buffer on the way.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ckptscope.errors import Error
from ckptscope.serving.config import Config
from ckptscope.serving.exchange import Call, Event, Headers, Rejected, Reply
from ckptscope.serving.machine.node import Node
from ckptscope.serving.scheduling.placement import View

T = TypeVar("T")

_NEWS_EVERY_S = 0.5
_EVENTS_KEPT = 10_000


class News(NamedTuple):
    events: list[Event]
    status: dict[str, Any]
    view: View


@dataclass
class _Request:
    model: str
    held: AsyncExitStack = field(default_factory=AsyncExitStack)
    step: asyncio.Future[Any] | None = None
    reply: Reply | None = None


class NodeActor:
    """Expected failures are returned, not raised, since Ray would wrap them in a traceback."""

    def __init__(self, config: Config, name: str) -> None:
        self._events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self._has_news = asyncio.Event()
        self._node = Node(config, self._emit, cluster=True)
        self._node.name = name
        self._requests: dict[int, _Request] = {}

    async def open(self) -> str | None:
        """Get ready, or return why that cannot be done."""
        try:
            await self._node.open()
        except Error as error:
            return str(error)
        self._has_news.set()
        return None

    async def close(self) -> None:
        await self._node.close()

    async def news(self) -> News:
        """Return what has happened since the last call: at once if anything has, or else soon."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), _NEWS_EVERY_S)
        self._has_news.clear()
        events = [self._events.popleft() for _ in range(len(self._events))]
        return News(events, self._node.status()[0], self._node.view())

    async def preload(self, model: str) -> None:
        self._node.preload(model)

    async def dismiss(self, model: str) -> None:
        self._node.dismiss(model)

    async def admit(self, number: int, model: str) -> float | Rejected:
        """Wait for the model, and keep it running until `end`. Return the seconds waited."""
        self._requests[number] = _Request(model)
        return await self._step(
            number, lambda request: request.held.enter_async_context(self._node.admitted(model))
        )

    async def send(self, number: int, call: Call) -> tuple[int, Headers] | Rejected:
        """Send the call, and return the answer's status and headers."""

        async def send(request: _Request) -> tuple[int, Headers]:
            sent = self._node.sent(request.model, call, 0)
            request.reply = await request.held.enter_async_context(sent)
            return request.reply.status, request.reply.headers

        return await self._step(number, send)

    async def read(self, number: int) -> bytes | Rejected:
        """Return the next part of the answer's body, or nothing at its end."""

        def read(request: _Request) -> Awaitable[bytes]:
            assert request.reply
            return request.reply.read()

        return await self._step(number, read)

    async def end(self, number: int) -> None:
        """Let go of a request, at whatever stage it is."""
        if request := self._requests.pop(number, None):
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
                try:
                    return step.result()
                except Rejected as rejected:
                    return Rejected(*rejected.args)
        return Rejected("unavailable", "The request was withdrawn.")
