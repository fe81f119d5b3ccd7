"""What passes between the gateway and its backend, which is one machine or a cluster."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from ckptscope.serving.config import Config

Headers = list[tuple[str, str]]
Event = dict[str, Any]  # one line of the log; its key "event" names the kind
Emit = Callable[[Event], None]

UNREACHED = "unreached"  # the code of a request that no server saw, and that may be sent again
LOG_BYTES = 64 << 10
LOG_QUOTE = " Its log, "  # what follows these words in an error is not for clients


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


Directions = dict[str, str]  # for each machine, the address at which it waits to be taken over


class Backend(Protocol):
    """Something that runs the models. Its errors for clients never quote a server's log."""

    async def open(self, predecessor: Directions | None = None) -> None:
        """Get ready for requests. With directions, take the servers over from another gateway."""

    async def close(self) -> None:
        """Stop every server, unless they have been handed over."""

    def hurry(self) -> None:
        """Give no server time to stop."""

    async def reload(self, config: Config) -> None:
        """Take on these settings. Servers whose own have not changed keep their processes."""

    async def offer(self) -> Directions:
        """Wait, in the background, for another gateway to take the servers over."""

    def has_handed_over(self) -> bool:
        """Return whether the servers are another gateway's now, which admits our last requests."""

    def resign(self) -> None:
        """Note that the other gateway serves now."""

    def guests(self) -> int:
        """Return how many requests we hold for the gateway that we took over from."""

    def exchange(self, name: str, call: Call) -> AbstractAsyncContextManager[Reply]:
        """Wait until the model runs, and send it the call. It stays on the GPU during the block."""

    async def load(self, name: str) -> None:
        """Return once the model runs."""

    async def unload(self, name: str) -> None:
        """Return once the model's servers have stopped. Requests in flight get `drain` seconds."""

    async def log(self, name: str, most_bytes: int = LOG_BYTES) -> str:
        """Return the end of what the model's servers have printed."""

    def problems(self) -> list[str]:
        """Return what keeps it from serving. No model is named."""

    def unready(self) -> list[str]:
        """Return the pinned models that do not run yet."""

    def status(self) -> list[dict[str, Any]]:
        """Describe each machine, with its GPUs and models, as JSON."""


def no_such_model(name: str) -> Rejected:
    """Return the error for a model that a reload has just removed."""
    return Rejected("model_not_found", f"There is no model {name!r} any more.")


def asleep(name: str) -> Rejected:
    """Return the error for a call that may not wake its model."""
    return Rejected("asleep", f"{name} is not running, and this path does not wake it.")


def for_clients(message: str) -> str:
    """Return an error without what it quotes of a server's log, which may hold tokens."""
    words, quote, _ = message.partition(LOG_QUOTE)
    return f"{words} Its log may say why." if quote else words
