"""A request's right to use one server, and the call that it makes under that right."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import aiohttp

from ckptscope.serving.exchange import UNREACHED, Call, Rejected, Reply
from ckptscope.serving.machine.upstream import Connections

T = TypeVar("T")

_NOTICED_WITHIN_S = 0.5  # a server's death
_KEY_HEADERS = ("authorization", "x-api-key")


@dataclass(eq=False)
class Lease:
    """The server stays on the GPU until `release`, which is told if the request timed out."""

    model: str
    pid: int
    port: int
    key: str | None = field(repr=False)
    timeout: float
    release: Callable[[bool], None]
    on_answer: Callable[[], None] = lambda: None
    waited_s: float = 0
    timed_out: bool = False


@asynccontextmanager
async def sent(connections: Connections, lease: Lease, call: Call) -> AsyncIterator[Reply]:
    """Send the call to the lease's server. Leaving the block hangs up."""
    name, patience_s = lease.model, lease.timeout if lease.timeout < math.inf else None

    async def in_time(answer: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(patience_s) as limit:
                value = await answer
        except aiohttp.ClientConnectorError:
            await asyncio.sleep(_NOTICED_WITHIN_S)
            raise Rejected(UNREACHED, f"Cannot reach the server of {name}.", 1) from None
        except (aiohttp.ClientError, OSError) as error:
            if not limit.expired():
                raise Rejected("bad_gateway", f"The server of {name} broke off: {error}") from None
            lease.timed_out = True
            why = f"The server of {name} sent nothing for {patience_s:g} s, which is its `timeout`."
            raise Rejected("gateway_timeout", why) from None
        lease.on_answer()
        return value

    if lease.key:
        headers = [pair for pair in call.headers if pair[0].lower() not in _KEY_HEADERS]
        call = call._replace(headers=[*headers, ("Authorization", f"Bearer {lease.key}")])
    response = await in_time(connections.send(lease.port, call))

    def read() -> Awaitable[bytes]:
        return in_time(response.content.readany())

    try:
        headers = list(response.headers.items())
        yield Reply(response.status, headers, read, lease.waited_s, lease.port)
    finally:
        response.close()
