"""The ports and socket names that a replica will bind."""

import socket
from collections.abc import Mapping
from contextlib import ExitStack

from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.host import procfs
from ckptscope.errors import UsageError
from ckptscope.snapshots.criu import connections, images
from ckptscope.snapshots.criu.wire import Image
from ckptscope.text import printable

_LAST_PORT = 65535


def _bind(stack: ExitStack, listener: images.Listener, port: int) -> int:
    probe = stack.enter_context(socket.socket(listener.family, listener.kind))
    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, listener.kind == socket.SOCK_STREAM)
    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, bool(port) and listener.reuses_port)
    if listener.family == socket.AF_INET6:
        probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, listener.v6_only)
    probe.bind((listener.address, port))
    return int(probe.getsockname()[1])


def choose(files: Image, asked: Mapping[int, int]) -> dict[int, int]:
    """Return the port that is to take the place of each, once it was seen to be free.

    In `asked`, a new port of 0 stands for any free one.
    """
    listeners = [*images.listeners(files)]
    ports = {each.port: asked.get(each.port, each.port) for each in listeners}
    for old, new in asked.items():
        if old not in ports:
            has = ", ".join(map(str, ports)) or "none"
            raise UsageError(f"The snapshot has no port {old}. It has: {has}.")
        if not 0 <= new <= _LAST_PORT or (new and [*ports.values()].count(new) > 1):
            raise UsageError(f"Port {old} cannot become {new}. Choose another.")
    with ExitStack() as stack:
        for each in listeners:
            try:
                ports[each.port] = _bind(stack, each, ports[each.port])
            except OSError as error:
                raise Refused(
                    f"It cannot listen on port {ports[each.port]} of {each.address}: "
                    f"{error.strerror}. Give this replica another port in place of {each.port}.",
                    code="busy",
                    options=["port"],
                ) from None
    return ports


def for_connections(files: Image, ports: Mapping[int, int]) -> dict[int, tuple[int, int]]:
    """Return the two ports for each connected socket, its own first, by the file's id.

    An end that a listener accepted follows that listener. Any other gets a free port, since the
    original or another replica may have the same connection.
    """
    chosen, found = {}, {}
    with ExitStack() as stack:
        for one, other in connections.inside(files):
            for end in (one.ours, other.ours):
                if end.port in ports and (end is one.ours or one.ours.port not in ports):
                    chosen[end] = ports[end.port]
                elif end not in chosen:
                    family = socket.AF_INET6 if ":" in end.address else socket.AF_INET
                    probe = stack.enter_context(socket.socket(family))
                    probe.bind(("", 0))
                    chosen[end] = probe.getsockname()[1]
            found[one.file_id] = chosen[one.ours], chosen[other.ours]
            found[other.file_id] = chosen[other.ours], chosen[one.ours]
    return found


def check_socket_names(files: Image) -> None:
    """CRIU would take a name away from the server that has it."""
    rows = (line.split(None, 7) for line in procfs.lines("/proc/net/unix")[1:])
    if taken := sorted(images.socket_names(files) & {row[7] for row in rows if len(row) > 7}):
        raise Refused(
            f"Its Unix socket {printable(taken[0])} is in use. Stop the program that has it, or "
            "start this replica in a container of its own.",
            code="busy",
        )
