"""The endpoint's routes, and the passing of requests and streams."""

import asyncio
import hmac
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import resources
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ckptscope.serving.config import Config
from ckptscope.serving.exchange import UNREACHED, Backend, Call, Emit, Event, Rejected, Reply
from ckptscope.serving.gateway.monitor import Monitor
from ckptscope.serving.gateway.routing import Router, answer_headers
from ckptscope.text import size

_STATUSES = {
    "bad_request": 400,
    "invalid_api_key": 401,
    "not_found": 404,
    "model_not_found": 404,
    "too_large": 413,
    "busy": 429,
    "not_implemented": 501,
    "bad_gateway": 502,
}
_CLIENT_LEFT = 499
_WITHOUT_KEY = ("/", "/health")  # neither tells anything about the models
_FULL_BODIES_HELD = 32
_TRIES = 3
_STALL_S = 60  # a client that reads nothing for this long must not keep a model on the GPU
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:"
)


def _error(rejected: Rejected) -> web.Response:
    """The response for a request that we turn away, in the shape that OpenAI's clients expect."""
    status = _STATUSES.get(rejected.code, 503)
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": rejected.message, "type": kind, "param": None, "code": rejected.code}
    response = web.json_response({"error": error}, status=status)
    if rejected.retry_after:
        response.headers["Retry-After"] = str(math.ceil(rejected.retry_after))
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


class Gateway:
    """The web application. Once `draining` is set it takes no new request for a model."""

    def __init__(self, config: Config, backend: Backend, monitor: Monitor, emit: Emit) -> None:
        self.draining = False
        self.active: set[asyncio.Task[Any]] = set()  # the requests for models
        self._config, self._backend, self._monitor, self._emit = config, backend, monitor, emit
        self._router = Router(config.models, keyed=bool(config.api_keys))
        self._keys = [key.encode(errors="surrogateescape") for key in config.api_keys]
        self._created = int(time.time())
        self._buffered = 0
        self.app = web.Application(middlewares=[self._guard])
        self.app.router.add_get("/", self._page)
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/status", self._status)
        self.app.router.add_get("/metrics", self._metrics)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_get("/v1/models/{name:.+}", self._models)
        self.app.router.add_route("*", r"/{rest:[\s\S]*}", self._pass_on)

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            is_open = request.method in ("GET", "HEAD") and request.path in _WITHOUT_KEY
            if self._keys and not is_open and not self._has_key(request):
                raise Rejected("invalid_api_key", "Send the key as `Authorization: Bearer KEY`.")
            return await handler(request)
        except Rejected as rejected:
            return _error(rejected)

    def _has_key(self, request: web.Request) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else request.headers.get("X-Api-Key")
        raw = (given or "").encode(errors="surrogateescape")
        return any(hmac.compare_digest(raw, key) for key in self._keys)

    async def _page(self, request: web.Request) -> web.Response:
        page = resources.files("ckptscope.serving.gateway").joinpath("page.html").read_bytes()
        headers = {"Content-Security-Policy": _PAGE_POLICY}
        return web.Response(body=page, content_type="text/html", charset="utf-8", headers=headers)

    async def _health(self, request: web.Request) -> web.Response:
        word = "draining" if self.draining else "ok" if self._backend.status() else "no nodes"
        return web.json_response({"status": word}, status=200 if word == "ok" else 503)

    async def _status(self, request: web.Request) -> web.Response:
        return web.json_response(self._monitor.status())

    async def _metrics(self, request: web.Request) -> web.Response:
        text = generate_latest(self._monitor.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, request: web.Request) -> web.Response:
        rows = self._monitor.status()["models"]

        def entry(name: str) -> dict[str, Any]:
            state = rows[self._router.find(name).name]["state"]
            fixed = {"object": "model", "created": self._created, "owned_by": "ckptscope"}
            return {"id": name, **fixed, "state": state}

        if name := request.match_info.get("name"):
            return web.json_response(entry(name))
        return web.json_response({"object": "list", "data": [*map(entry, self._router.by_name)]})

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        began, task = time.monotonic(), asyncio.current_task()
        assert task
        event: Event = {"event": "request", "model": None, "path": request.path[:200]}
        event |= {"status": _CLIENT_LEFT, "waited_s": None}
        self.active.add(task)
        try:
            if self.draining:
                raise Rejected("draining", "The gateway is stopping.", 1)
            if request.headers.get("Upgrade", "").lower() == "websocket":
                raise Rejected("not_implemented", "WebSockets are not passed on.")
            async with self._body(request) as body:
                model, call = self._router.route(request, body)
                event["model"] = model.name
                async with self._reply(model.name, call) as reply:
                    event["waited_s"] = round(reply.waited_s, 4)
                    reply = reply._replace(headers=answer_headers(request, call, reply.headers))
                    return await self._stream(request, reply, event)
        except Rejected as rejected:
            response = _error(rejected)
            event |= {"status": response.status, "error": rejected.message}
            return response
        finally:
            self.active.discard(task)
            seconds = round(time.monotonic() - began, 4)
            self._emit(event | {"seconds": seconds})

    @asynccontextmanager
    async def _body(self, request: web.Request) -> AsyncIterator[bytes]:
        """Read the body, which counts against the limit on all bodies until the block ends."""
        most, length = self._config.max_body, 0
        parts: list[bytes] = []
        try:
            while max(length, request.content_length or 0) <= most:
                try:
                    async with asyncio.timeout(_STALL_S):
                        part = await request.content.readany()
                except (web.RequestPayloadError, TimeoutError):
                    raise Rejected("bad_request", "The body is damaged, or never came.") from None
                if not part:
                    body, parts = b"".join(parts), []
                    yield body
                    return
                parts.append(part)
                length += len(part)
                self._buffered += len(part)
                if length <= most and self._buffered > _FULL_BODIES_HELD * most:
                    raise Rejected("busy", "Too many large requests are under way.", 1)
            raise Rejected("too_large", f"The body is larger than `max_body`, {size(most)}.")
        finally:
            self._buffered -= length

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

    async def _stream(self, request: web.Request, reply: Reply, event: Event) -> web.StreamResponse:
        response = web.StreamResponse(status=reply.status, headers=reply.headers)
        try:
            await response.prepare(request)
            while part := await reply.read():
                async with asyncio.timeout(_STALL_S):
                    event["status"] = _CLIENT_LEFT
                    await response.write(part)
                    # A client may hang up as soon as it has the last byte, or an end marker.
                    event["status"] = reply.status
            event["status"] = reply.status
            return response
        except Rejected as rejected:
            event |= {"status": _STATUSES["bad_gateway"], "error": rejected.message}
        except (ConnectionError, TimeoutError):
            event["status"] = _CLIENT_LEFT
        if request.transport:  # an orderly end would pass half an answer off as a whole one
            request.transport.abort()
        return response
