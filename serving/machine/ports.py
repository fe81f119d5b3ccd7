"""The loopback ports that the servers listen on."""

import random
import socket
from contextlib import suppress

from ckptscope.errors import Error

# Below the kernel's ephemeral range, so that no outgoing connection takes a port during a start.
_PORTS = range(20000, 32000)

_given: dict[int, object] = {}


def _reserve(port: int) -> bool:
    with suppress(OSError), socket.socket() as trial:
        trial.bind(("127.0.0.1", port))
        return _given.setdefault(port, trial) is trial
    return False


def take() -> int:
    """Set aside a free port, until `release`."""
    for candidate in random.SystemRandom().sample(_PORTS, 200):
        if _reserve(candidate):
            return candidate
    raise Error(f"No port from {_PORTS.start} to {_PORTS.stop} is free.")


def keep(port: int) -> None:
    """Set aside the port of a server that runs already."""
    _given.setdefault(port, None)


def release(port: int) -> None:
    _given.pop(port, None)
