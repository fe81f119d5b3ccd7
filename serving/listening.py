"""The gateway's listening socket, and what the process needs in order to be a good service."""

import ipaddress
import os
import resource
import socket
from contextlib import suppress
from typing import Any, NamedTuple

from ckptscope.errors import Error
from ckptscope.serving.config import KEY_VARIABLE, Config

BACKLOG = 2048
_DESCRIPTORS = 65536  # a stream takes two, and the usual limit is 1024


class Address(NamedTuple):
    family: socket.AddressFamily
    parts: tuple[Any, ...]  # the host and the port first

    def is_that_of(self, listener: socket.socket) -> bool:
        host, port = listener.getsockname()[:2]
        return self.parts[0] == host and self.parts[1] in (0, port)


def check_exposure(address: str, config: Config, no_auth: bool) -> None:
    """Refuse to listen on an IP address other than loopback with neither a key nor a waiver."""
    if not (ipaddress.ip_address(address).is_loopback or config.api_keys or no_auth):
        raise Error(
            f"Cannot listen on {address} without an API key: anybody who reaches it could use "
            f"every server. Set {KEY_VARIABLE}, or `api_keys` in the file, or waive this.",
            options=("no_auth",),
        )


def _cannot_listen(config: Config, error: Exception) -> Error:
    why = str(getattr(error, "strerror", error)).partition(" (")[0]
    host, port = config.listen
    return Error(f"Cannot listen on {host}:{port}: {why}. Choose another address.")


def resolve(config: Config, no_auth: bool) -> Address:
    """Return the address to listen on, IPv4 if there is one, unless it would let strangers in."""
    try:
        found = socket.getaddrinfo(*config.listen, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(config, error) from None
    family, _, _, _, parts = min(found, key=lambda one: one[0])
    check_exposure(str(parts[0]), config, no_auth)
    return Address(family, parts)


def bind(config: Config, address: Address) -> socket.socket:
    try:
        return socket.create_server(address.parts, family=address.family, backlog=BACKLOG)
    except OSError as error:
        raise _cannot_listen(config, error) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))


def tell_systemd(*lines: str) -> None:
    """Send news to the service manager, if there is one. See sd_notify(3)."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            address = f"\0{path[1:]}" if path.startswith("@") else path
            manager.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, address)
