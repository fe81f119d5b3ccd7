"""The routes that operate the gateway. Each answers once it is done."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from ckptscope.errors import Error
from ckptscope.serving.config import Model
from ckptscope.serving.exchange import Backend, Rejected
from ckptscope.serving.gateway.monitor import Monitor

PREFIX = "/admin/"
Reload = Callable[[], Awaitable[dict[str, list[str]]]]
_ROUTES = "POST models/NAME/load, POST models/NAME/unload, GET models/NAME/log and POST reload"
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class Admin:
    """`find` gives the model that a name or an alias stands for."""

    def __init__(
        self, backend: Backend, monitor: Monitor, find: Callable[[str], Model], reload: Reload
    ) -> None:
        self._backend, self._monitor, self._find, self._reload = backend, monitor, find, reload

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(PREFIX + "models/{name:.+}/load", self._load),
            web.post(PREFIX + "models/{name:.+}/unload", self._unload),
            web.get(PREFIX + "models/{name:.+}/log", self._log),
            web.post(PREFIX + "reload", self._reload_file),
            web.get(PREFIX + "status", self._status),
            web.route("*", PREFIX + r"{rest:[\s\S]*}", self._unknown),
        ]

    def _name(self, request: web.Request) -> str:
        return self._find(request.match_info["name"]).name

    def _done(self, name: str) -> web.Response:
        row: dict[str, Any] = self._monitor.status()["models"].get(name, {})
        return web.json_response({"model": name, "state": row.get("state", "stopped")})

    async def _load(self, request: web.Request) -> web.Response:
        await self._backend.load(name := self._name(request))
        return self._done(name)

    async def _unload(self, request: web.Request) -> web.Response:
        # Shielded, so that a client that hangs up does not leave it half done.
        await asyncio.shield(self._backend.unload(name := self._name(request)))
        return self._done(name)

    async def _log(self, request: web.Request) -> web.Response:
        text = await self._backend.log(self._name(request))
        return web.Response(text=text, headers=_PRIVATE)

    async def _reload_file(self, request: web.Request) -> web.Response:
        try:
            return web.json_response(await asyncio.shield(self._reload()))
        except Error as error:
            raise Rejected("bad_settings", f"Nothing was changed.\n{error}") from None

    async def _status(self, request: web.Request) -> web.Response:
        return web.json_response(self._monitor.status(with_logs=True), headers=_PRIVATE)

    async def _unknown(self, request: web.Request) -> web.Response:
        raise Rejected("not_found", f"Under {PREFIX} there are {_ROUTES}.")
