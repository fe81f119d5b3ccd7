"""What passes between the gateway and its backend, which is one machine or a cluster."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

Headers = list[tuple[str, str]]
Event = dict[str, Any]  # one line of the log; its key "event" names the kind
Emit = Callable[[Event], None]

UNREACHED = "unreached"  # the code of a request that no server saw, and that may be sent again


class Call(NamedTuple):
    """An HTTP request, to be passed on to a model's server."""

    method: str
    target: str  # the path and the query, still encoded
    headers: Headers
    body: bytes
    conversation: str | None = None  # calls that share one go to the same replica, if they can
    wakes: bool = True  # if not, only a running server gets it, and it does not count as use


class Reply(NamedTuple):
    """A server's answer. `read` gives the next part of its body, and nothing at its end."""

    status: int
    headers: Headers
    read: Callable[[], Awaitable[bytes]]
    waited_s: float  # before the request could go to the server
    port: int = 0  # the server's own, which it may name in a redirect


class Rejected(Exception):
    """A request that gets an error of ours in place of a server's answer."""

    def __init__(self, code: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(code, message, retry_after)
        self.code, self.message, self.retry_after = code, message, retry_after


class Backend(Protocol):
    """Something that runs the models."""

    async def open(self) -> None:
        """Get ready for requests."""

    async def close(self) -> None:
        """Stop every server."""

    def exchange(self, name: str, call: Call) -> AbstractAsyncContextManager[Reply]:
        """Wait until the model runs, and send it the call. It stays on the GPU during the block."""

    def status(self) -> list[dict[str, Any]]:
        """Describe each machine, with its GPUs and models, as JSON."""
