"""A gateway's life: listen, serve until told to stop, drain, and stop the servers."""

import asyncio
import ipaddress
import logging
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

from ckptscope.errors import Error
from ckptscope.serving.config import KEY_VARIABLE, Config
from ckptscope.serving.exchange import Backend, Emit, Event
from ckptscope.serving.gateway.app import Gateway
from ckptscope.serving.gateway.monitor import Monitor
from ckptscope.serving.machine.node import Node

_BACKLOG = 2048
_DESCRIPTORS = 65536  # a stream takes two, and the usual limit is 1024


def check_exposure(address: str, config: Config, no_auth: bool) -> None:
    """Refuse to listen on an IP address other than loopback with neither a key nor a waiver."""
    if not (ipaddress.ip_address(address).is_loopback or config.api_keys or no_auth):
        raise Error(
            f"Cannot listen on {address} without an API key: anybody who reaches it could use "
            f"every server. Set {KEY_VARIABLE}, or `api_keys` in the file, or waive this.",
            options=("no_auth",),
        )


def _bind(config: Config, no_auth: bool) -> socket.socket:
    host, port = config.listen
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda one: one[0])  # IPv4 if there is one
        check_exposure(str(address[0]), config, no_auth)
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        why = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise Error(f"Cannot listen on {host}:{port}: {why}. Choose another address.") from None


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))


class _Complaints(logging.Handler):
    """Turns what aiohttp logs, mostly malformed requests, into events in place of tracebacks."""

    def __init__(self, emit: Emit) -> None:
        super().__init__(logging.WARNING)
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]!r:.500}" if record.exc_info else ""
        self._emit({"event": "http_error", "message": f"{record.getMessage()}{cause}"})


class Service:
    """Serves `config` here, or on the Ray cluster at `ray`. Every event is given to `log`."""

    def __init__(
        self, config: Config, log: Emit, ray: str | None = None, no_auth: bool = False
    ) -> None:
        self._config, self._log, self._ray, self._no_auth = config, log, ray, no_auth
        self._monitor = Monitor(config.models)
        self._stopping, self._hurrying = asyncio.Event(), asyncio.Event()

    def stop(self) -> None:
        """Begin to drain. A second call cuts the drain short."""
        (self._hurrying if self._stopping.is_set() else self._stopping).set()

    async def run(self, on_open: Callable[[], None] = lambda: None) -> None:
        """Serve until `stop` is called, and return once every server has ended.

        `on_open` is the time to take over signals, since joining Ray replaces their handlers.
        """
        _allow_many_connections()
        with _bind(self._config, self._no_auth) as listener:
            backend = self._monitor.backend = self._backend()
            await backend.open()
            try:
                on_open()
                await self._serve(listener, backend)
            finally:
                await backend.close()
        self._emit({"event": "stopped"})

    def _emit(self, event: Event) -> None:
        event = {"time": round(time.time(), 3), **event}
        self._monitor.count(event)
        self._log(event)

    def _backend(self) -> Backend:
        if self._ray is None:
            return Node(self._config, self._emit)
        from ckptscope.serving.distributed.router import Cluster

        return Cluster(self._config, self._emit, self._ray)

    async def _serve(self, listener: socket.socket, backend: Backend) -> None:
        gateway = Gateway(self._config, backend, self._monitor, self._emit)
        logger = logging.Logger(__name__)
        logger.addHandler(_Complaints(self._emit))
        runner = web.AppRunner(
            gateway.app,
            handler_cancellation=True,
            logger=logger,
            access_log=None,
            shutdown_timeout=1,
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=_BACKLOG).start()
            host, port = listener.getsockname()[:2]
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            self._emit({"event": "listening", "url": url, "models": len(self._config.models)})
            await self._stopping.wait()
            gateway.draining = True
            self._emit({"event": "draining", "requests": len(gateway.active)})
            deadline = time.monotonic() + self._config.drain
            while gateway.active and time.monotonic() < deadline and not self._hurrying.is_set():
                await asyncio.sleep(0.02)
            for request in gateway.active:
                request.cancel()
        finally:
            await runner.cleanup()
