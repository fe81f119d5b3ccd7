"""The endpoint's routes, and who may use each."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ckptscope.serving.config import Config, Model
from ckptscope.serving.exchange import Backend, Emit, Event, Rejected
from ckptscope.serving.gateway import admin, catalog, errors, page
from ckptscope.serving.gateway.access import Access, is_preflight
from ckptscope.serving.gateway.monitor import Monitor
from ckptscope.serving.gateway.proxy import CLIENT_LEFT, Proxy

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_WITHOUT_KEY = ("/", "/health", "/ready")  # none tells anything about the models


class Gateway:
    """The web application. Once `draining` is set it takes no new request for a model."""

    def __init__(
        self,
        config: Config,
        backend: Backend,
        monitor: Monitor,
        emit: Emit,
        reload: admin.Reload,
    ) -> None:
        self.draining = False
        self.active: set[asyncio.Task[Any]] = set()  # the requests for models
        self._backend, self._monitor, self._emit = backend, monitor, emit
        self._access, self._proxy = Access(config), Proxy(config, backend)
        self.app = web.Application(
            middlewares=[self._guard], handler_args={"auto_decompress": False}
        )
        self.app.on_response_prepare.append(self._share)
        routes = self.app.router
        routes.add_get("/", page.serve)
        routes.add_get("/health", self._health)
        routes.add_get("/ready", self._ready)
        routes.add_get("/status", self._status)
        routes.add_get("/metrics", self._metrics)
        routes.add_get("/v1/models", self._models)
        routes.add_get("/v1/models/{name:.+}", self._models)
        routes.add_routes(admin.Admin(backend, monitor, self._find, reload).routes())
        routes.add_route("*", r"/{rest:[\s\S]*}", self._pass_on)

    def configure(self, config: Config) -> None:
        """Take new settings. Requests that are under way go on as they began."""
        self._access = Access(config)
        self._proxy.configure(config)
        self._monitor.models = config.models

    def _find(self, name: str) -> Model:
        return self._proxy.router.find(name)

    @web.middleware
    async def _guard(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            if is_preflight(request):
                return self._access.preflight(request)
            if request.path.startswith(admin.PREFIX):
                self._access.admit_operator(request)
            elif request.method not in ("GET", "HEAD") or request.path not in _WITHOUT_KEY:
                self._access.admit(request)
            return await handler(request)
        except Rejected as rejected:
            return errors.response_for(request, rejected)

    async def _share(self, request: web.Request, response: web.StreamResponse) -> None:
        self._access.share(request, response)

    async def _health(self, request: web.Request) -> web.Response:
        if self.draining:
            return web.json_response({"status": "draining"}, status=503)
        if problems := self._backend.problems():
            return web.json_response({"status": problems[0], "problems": problems}, status=503)
        return web.json_response({"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        health = await self._health(request)
        if health.status == 200 and (unready := self._backend.unready()):
            return web.json_response({"status": "loading", "models": len(unready)}, status=503)
        return health

    async def _status(self, request: web.Request) -> web.Response:
        return web.json_response(self._monitor.status())

    async def _metrics(self, request: web.Request) -> web.Response:
        text = generate_latest(self._monitor.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, request: web.Request) -> web.Response:
        rows, router = self._monitor.status()["models"], self._proxy.router
        if name := request.match_info.get("name"):
            return web.json_response(catalog.entry(name, router.find(name), rows))
        entries = [catalog.entry(name, router.find(name), rows) for name in router.listed]
        return web.json_response(catalog.listing(entries))

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        began, task = time.monotonic(), asyncio.current_task()
        assert task
        event: Event = {"event": "request", "model": None, "path": request.path[:200]}
        event |= {"status": CLIENT_LEFT, "waited_s": None}
        self.active.add(task)
        try:
            if self.draining:
                raise Rejected("draining", "The gateway is stopping.", 1)
            return await self._proxy.pass_on(request, self._access.has_our_key(request), event)
        except Rejected as rejected:
            event |= {"status": errors.status_of(rejected), "error": rejected.message}
            raise
        finally:
            self.active.discard(task)
            self._emit(event | {"seconds": round(time.monotonic() - began, 4)})
