"""The gateway's HTTP connections to the servers on its own machine."""

import socket
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import aiohttp
from yarl import URL

from ckptscope.serving.exchange import Call

_IDLE_S = 1.5  # shorter than common servers keep a connection, and some keep a thread for it
_IDEMPOTENT = ("GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE")


def _session(
    connector: aiohttp.TCPConnector, *traces: aiohttp.TraceConfig
) -> aiohttp.ClientSession:
    """A session that adds nothing to a request, changes no answer, and has no deadline."""
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        trace_configs=[*traces],
    )


async def _note_reuse(session: object, context: SimpleNamespace, details: object) -> None:
    context.trace_request_ctx["reused"] = True


def _acknowledge(response: aiohttp.ClientResponse) -> None:
    """A server without TCP_NODELAY holds its body back until we acknowledge its headers, and on a
    reused connection the kernel would put that off for 40 ms."""
    if response.connection and (transport := response.connection.transport):
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1
            )


class Connections:
    """Reuses connections, which saves about half of what the gateway adds to a request."""

    def __init__(self) -> None:
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(_note_reuse)
        self._pooled = _session(aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S), trace)
        self._fresh = _session(aiohttp.TCPConnector(limit=0, force_close=True))

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()

    async def send(self, port: int, call: Call) -> aiohttp.ClientResponse:
        """Return the server's answer, once its headers have come.

        A server may close an idle connection just as we send on it, so a call that gets no answer
        on a reused connection is sent once more, on a new one. But only if it does no harm to run
        twice (RFC 9110, 9.2.2), since the server may as well have read it first.
        """
        url, seen = URL(f"http://127.0.0.1:{port}{call.target}", encoded=True), {"reused": False}
        options: dict[str, Any] = {"headers": call.headers, "allow_redirects": False}
        options["data"] = call.body or None
        try:
            response = await self._pooled.request(
                call.method, url, trace_request_ctx=seen, **options
            )
        except aiohttp.ClientConnectionError:
            if not (seen["reused"] and call.method in _IDEMPOTENT):
                raise
            response = await self._fresh.request(call.method, url, **options)
        _acknowledge(response)
        return response
