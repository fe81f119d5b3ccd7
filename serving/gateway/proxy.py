"""Passing a request on to its model's server, and streaming the answer back."""

import asyncio
import secrets
import socket
import struct
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from aiohttp import HttpVersion11, web

from ckptscope.serving.config import Config
from ckptscope.serving.exchange import UNREACHED, Backend, Call, Event, Rejected, Reply
from ckptscope.serving.gateway import conversations, errors, headers
from ckptscope.serving.gateway.bodies import STALL_S, Bodies
from ckptscope.serving.gateway.conversations import Owner, Responses
from ckptscope.serving.gateway.routing import Route, Router, Unnamed
from ckptscope.serving.gateway.usage import Usage

CLIENT_LEFT = 499
_TRIES = 3
_SMALL_BODY = 256 << 10  # a larger one is looked into on a thread
_SCRAPED = ("/metrics", "/v1/metrics")
_NEW_RESPONSE = "/v1/responses"
_MOST_ASKED = 16  # servers, for an answer that we do not remember


def _reset_on_close(request: web.Request, reset: bool) -> None:
    """HTTP/1.0 ends a stream by closing, so only a reset tells the client that it was cut short.
    The kernel sends one even if we are killed."""
    if request.version < HttpVersion11 and (transport := request.transport):
        with suppress(OSError):
            linger = struct.pack("ii", reset, 0)
            transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, linger
            )


class Proxy:
    def __init__(self, config: Config, backend: Backend) -> None:
        self._backend, self._responses = backend, Responses()
        self._bodies, self.router = Bodies(config.max_body), Router(config.models)

    def configure(self, config: Config) -> None:
        self._bodies.most, self.router = config.max_body, Router(config.models)

    async def pass_on(
        self, request: web.Request, has_our_key: bool, event: Event
    ) -> web.StreamResponse:
        """Answer the request, or raise `Rejected`. What becomes of it is noted in `event`."""
        began = time.monotonic()
        if request.headers.get("Upgrade", "").lower() == "websocket":
            raise Rejected("not_implemented", "WebSockets are not passed on.")
        async with self._bodies.read(request) as body:
            route = await self._route(request, body)
            name = event["model"] = route.model.name
            if request.rel_url.raw_path == route.prefix and request.method in ("GET", "HEAD"):
                event["status"] = 308  # without the slash, its page's links would miss the prefix
                return web.Response(status=308, headers={"Location": route.prefix + route.target})
            call, prefix = self._call(request, route, has_our_key), route.prefix
            del route  # its parsed fields can take many times the body's size
            async with self._reply(name, call) as reply:
                event["waited_s"] = round(reply.waited_s, 4)
                usage = Usage(reply.headers, began, wants_id=call.target.startswith(_NEW_RESPONSE))

                def see(part: bytes) -> None:
                    usage.see(part)
                    if usage.response_id:
                        self._responses.remember(usage.response_id, Owner(name, call.conversation))

                try:
                    reply = reply._replace(headers=headers.for_client(reply, prefix))
                    return await self._stream(request, reply, see, event)
                finally:
                    if call.method == "POST":  # any other would fetch what was counted before
                        event |= usage.figures()

    async def _route(self, request: web.Request, body: bytes, owner: str | None = None) -> Route:
        try:
            if len(body) <= _SMALL_BODY:
                return self.router.route(request, body, owner)
            async with self._bodies.one_at_a_time:
                return await asyncio.to_thread(self.router.route, request, body, owner)
        except Unnamed as unnamed:
            if owner or not (earlier := Responses.named_by(request.path, unnamed.fields)):
                raise
        return await self._route(request, body, await self._owner_of(earlier))

    async def _owner_of(self, response_id: str) -> str:
        """An earlier gateway may have passed that answer on, so the running servers are asked."""
        if owner := self._responses.get(response_id):
            return owner.model
        rows = (row for node in self._backend.status() for row in node["models"].items())
        call = Call("GET", f"{_NEW_RESPONSE}/{response_id}", [], b"", wakes=False)
        for name in [name for name, row in rows if row["state"] == "running"][:_MOST_ASKED]:
            with suppress(Rejected):
                async with self._backend.exchange(name, call) as reply:
                    if reply.status == 200:
                        self._responses.remember(response_id, Owner(name, None))
                        return str(name)
        raise Rejected(
            "not_found", f"No running server has {response_id[:200]}. Add ?model=NAME to ask one."
        )

    def _call(self, request: web.Request, route: Route, has_our_key: bool) -> Call:
        path, conversation = route.target.partition("?")[0], None
        if route.model.replicas.max > 1:
            earlier = self._responses.get(Responses.named_by(path, route.fields))
            conversation = earlier and earlier.conversation
            conversation = conversation or conversations.key_of(request.headers, route.fields)
            if not conversation and path == _NEW_RESPONSE:
                conversation = secrets.token_hex(8)
        is_scrape = request.method in ("GET", "HEAD") and path.rstrip("/") in _SCRAPED
        sent = headers.for_server(request, route.prefix, has_our_key)
        return Call(request.method, route.target, sent, route.body, conversation, not is_scrape)

    @asynccontextmanager
    async def _reply(self, name: str, call: Call) -> AsyncIterator[Reply]:
        """Exchange the call, again if its server or machine was lost before it got there."""
        async with AsyncExitStack() as stack:
            for tries_left in reversed(range(_TRIES)):
                try:
                    reply = await stack.enter_async_context(self._backend.exchange(name, call))
                    break
                except Rejected as rejected:
                    if rejected.code != UNREACHED or not tries_left:
                        raise
            yield reply

    async def _stream(
        self, request: web.Request, reply: Reply, see: Callable[[bytes], None], event: Event
    ) -> web.StreamResponse:
        response = web.StreamResponse(status=reply.status, headers=reply.headers)
        _reset_on_close(request, True)
        try:
            await response.prepare(request)
            while part := await reply.read():
                see(part)
                async with asyncio.timeout(STALL_S):
                    event["status"] = CLIENT_LEFT
                    await response.write(part)
                    # A client may hang up as soon as it has the last byte, or an end marker.
                    event["status"] = reply.status
            event["status"] = reply.status
            _reset_on_close(request, False)
            return response
        except Rejected as rejected:
            event |= {"status": errors.status_of(rejected), "error": rejected.message}
        except (ConnectionError, TimeoutError):
            event["status"] = CLIENT_LEFT
        if request.transport:  # an orderly end would pass half an answer off as a whole one
            request.transport.abort()
        return response
