"""A gateway's life: listen, serve and reload until told to stop or taken over, and drain."""

import asyncio
import dataclasses
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from aiohttp import web

from ckptscope.errors import Error
from ckptscope.serving import handover, listening
from ckptscope.serving.config import Config, load
from ckptscope.serving.exchange import Backend, Emit, Event, Rejected
from ckptscope.serving.gateway.app import Gateway
from ckptscope.serving.gateway.monitor import Monitor
from ckptscope.serving.machine.node import Node
from ckptscope.serving.machine.threads import blocking

_POLL_S = 0.02
_LINGER_S = 6.0  # most clients drop an idle connection sooner, so none is sending as we close it


class _Complaints(logging.Handler):
    """Turns what aiohttp logs, mostly malformed requests, into events in place of tracebacks."""

    def __init__(self, emit: Emit) -> None:
        super().__init__(logging.WARNING)
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]!r:.500}" if record.exc_info else ""
        self._emit({"event": "http_error", "message": f"{record.getMessage()}{cause}"})


class Service:
    """Serves `config` here, or on the Ray cluster at `ray`. Every event is given to `log`.

    With `take_over`, it succeeds a running gateway. `read` gives the settings for a reload.
    """

    def __init__(
        self,
        config: Config,
        log: Emit,
        ray: str | None = None,
        no_auth: bool = False,
        take_over: bool = False,
        read: Callable[[], Config] | None = None,
    ) -> None:
        self._config, self._log, self._ray, self._no_auth = config, log, ray, no_auth
        self._takes_over = take_over
        self._read = read or (lambda: load(config.path, previous=self._config))
        self._monitor = Monitor(config.models)
        self._stopping, self._hurrying = asyncio.Event(), asyncio.Event()
        self._over = asyncio.Event()  # by a stop or by a hand-over
        self._is_open = False
        self._reloading = asyncio.Lock()
        self._reloads: set[asyncio.Task[None]] = set()
        self._successor_serves: bool | None = None  # known once the servers are handed over

    def stop(self) -> None:
        """Begin to drain. A second call cuts that short, and gives the servers no time to stop."""
        if self._stopping.is_set():
            self._hurrying.set()
            if self._is_open:
                self._backend.hurry()
        self._stopping.set()
        self._over.set()

    def reload_soon(self) -> None:
        """Reload in the background. The log says how it went."""

        async def reload() -> None:
            with suppress(Error):
                await self.reload()

        self._reloads.add(task := asyncio.create_task(reload()))
        task.add_done_callback(self._reloads.discard)

    async def reload(self) -> dict[str, list[str]]:
        """Apply the file as it is now, and say which models that added, removed and changed.

        If anything is wrong with it, `Error` is raised and nothing changes.
        """
        async with self._reloading:
            try:
                config = await self._apply(await blocking(self._read))
            except Error as error:
                self._emit({"event": "reload_failed", "message": str(error)})
                raise
            old, new, self._config = self._config.models, config.models, config
            changes = {
                "added": [name for name in new if name not in old],
                "removed": [name for name in old if name not in new],
                "changed": [name for name in new if name in old and new[name] != old[name]],
            }
            self._emit({"event": "reloaded", **changes})
            self._give_notices()
            return changes

    async def run(self, on_open: Callable[[], None] = lambda: None) -> None:
        """Serve until `stop` is called, and return once every server has ended or been handed over.

        `on_open` is the time to take over signals, since joining Ray replaces their handlers.
        """
        listening.allow_many_connections()
        with ExitStack() as stack:
            address, heritage = listening.resolve(self._config, self._no_auth), None
            if self._takes_over:
                heritage = await handover.ask(self._config, address, bool(self._ray))
            if heritage:
                stack.callback(heritage.channel.close)
                self._listener = stack.enter_context(heritage.listener)
            if not (heritage and address.is_that_of(heritage.listener)):
                self._listener = stack.enter_context(listening.bind(self._config, address))
            self._backend = self._monitor.backend = self._make_backend()
            await self._backend.open(heritage.directions if heritage else None)
            self._is_open = True
            try:
                on_open()
                await self._serve(heritage)
            finally:
                await self._backend.close()
        if self._successor_serves is False:
            raise Error("The gateway that took the servers over has ended. Start one again.")
        self._emit({"event": "stopped"})

    def _emit(self, event: Event) -> None:
        event = {"time": round(time.time(), 3), **event}
        self._monitor.count(event)
        self._log(event)

    def _give_notices(self) -> None:
        for message in self._config.notices:
            self._emit({"event": "notice", "message": message})

    def _make_backend(self) -> Backend:
        if self._ray is None:
            return Node(self._config, self._emit)
        from ckptscope.serving.distributed.router import Cluster

        return Cluster(self._config, self._emit, self._ray)

    async def _apply(self, config: Config) -> Config:
        if self._stopping.is_set() or self._successor_serves is not None:
            raise Error("The gateway is stopping, so it does not reload.")
        listening.check_exposure(self._host, config, self._no_auth)
        config = dataclasses.replace(config, listen=self._config.listen)
        try:
            await self._backend.reload(config)
        except Rejected as rejected:
            raise Error(rejected.message) from None
        self._gateway.configure(config)
        return config

    async def _serve(self, heritage: handover.Inheritance | None) -> None:
        self._host = self._listener.getsockname()[0]
        self._gateway = Gateway(
            self._config, self._backend, self._monitor, self._emit, reload=self.reload
        )
        self._gateway.app.on_response_prepare.append(self._ask_to_reconnect)
        logger = logging.Logger(__name__)
        logger.addHandler(_Complaints(self._emit))
        runner = web.AppRunner(
            self._gateway.app,
            handler_cancellation=True,
            logger=logger,
            access_log=None,
            shutdown_timeout=1,
        )
        await runner.setup()
        assert runner.server
        loop = asyncio.get_running_loop()
        server = await loop.create_server(
            runner.server, sock=self._listener, backlog=listening.BACKLOG
        )
        try:
            listening.tell_systemd(f"MAINPID={os.getpid()}", "READY=1")
            if heritage:
                await heritage.accept()
                self._emit({"event": "took_over", "pid": heritage.pid})
            await self._await_end()
            if self._successor_serves is not None:
                await self._step_aside(server, runner.server)
            await self._drain()
        finally:
            server.close()
            await runner.cleanup()

    async def _await_end(self) -> None:
        """Serve until told to stop, or until another gateway has the servers."""
        is_cluster, over = bool(self._ray), self._over

        def on_done(is_serving: bool) -> None:
            self._successor_serves = is_serving
            self._backend.resign()
            over.set()

        with closing(
            handover.Vacancy(self._config, self._listener, self._backend, is_cluster, on_done)
        ):
            url = listening.url_of(self._listener)
            self._emit({"event": "listening", "url": url, "models": len(self._config.models)})
            self._give_notices()
            await over.wait()

    async def _ask_to_reconnect(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._successor_serves is not None:
            response.force_close()
            response.headers["Connection"] = "close"

    async def _step_aside(self, server: asyncio.Server, connections: web.Server) -> None:
        """Take no new connection, and serve those that we have for as long as they are in use."""
        self._emit({"event": "handed_over", "requests": len(self._gateway.active)})
        asyncio.get_running_loop().remove_reader(self._listener)
        await asyncio.sleep(_POLL_S)  # closing the server would drop what it has only just accepted
        server.close()
        used_at = time.monotonic()
        while not self._stopping.is_set():
            if self._gateway.active or self._backend.guests():
                used_at = time.monotonic()
            elif not connections.connections or time.monotonic() - used_at > _LINGER_S:
                return
            await asyncio.sleep(_POLL_S)

    async def _drain(self) -> None:
        gateway = self._gateway
        gateway.draining = True
        if self._successor_serves is None:
            listening.tell_systemd("STOPPING=1")
        self._emit({"event": "draining", "requests": len(gateway.active)})
        deadline = time.monotonic() + self._config.drain
        while (gateway.active or self._backend.guests()) and time.monotonic() < deadline:
            if self._hurrying.is_set():
                break
            await asyncio.sleep(_POLL_S)
        for request in gateway.active:
            request.cancel()
