"""The ports and socket names that a replica will bind."""

import errno
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

from ckptscope.checkpoint.errors import InUse
from ckptscope.checkpoint.host import procfs
from ckptscope.errors import UsageError
from ckptscope.snapshots import mounts, routes
from ckptscope.snapshots.criu import connections, images
from ckptscope.snapshots.criu.wire import CriuImage
from ckptscope.snapshots.reservations import reserve
from ckptscope.snapshots.routes import Redirection
from ckptscope.text import printable

_LAST_PORT = 65535
_TRIES = 8
_NEEDS_SHIM = "save it anew under `ckptscope run`, whose shim keeps replicas apart."


def _probe(listener: images.Listener, port: int, shares: bool) -> int:
    with socket.socket(listener.family, listener.kind) as probe:
        is_stream = listener.kind == socket.SOCK_STREAM
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, is_stream)
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shares)
        if listener.family == socket.AF_INET6:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, listener.v6_only)
        probe.bind((listener.address, port))
        return int(probe.getsockname()[1])


def _take(stack: ExitStack, listeners: Sequence[images.Listener], port: int, shares: bool) -> int:
    """Return the port, or for 0 any, once it was seen to be free for all of the listeners."""
    shares = shares and bool(port) and all(each.reuses_port for each in listeners)
    failure = OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    for _ in range(1 if port else _TRIES):
        try:
            bound = port
            for each in listeners:
                bound = _probe(each, bound, shares)
            if shares or reserve(stack, bound):
                return bound
        except OSError as error:
            failure = error
    raise failure


def choose(
    stack: ExitStack, files: CriuImage, asked: Mapping[int, int], can_move: bool
) -> dict[int, int]:
    """Return the port that is to take the place of each. No other start takes it during `stack`.

    In `asked`, a new port of 0 stands for any free one. Once any port is asked for, the others
    count as inner ones. With `can_move`, such a port gives way if it is taken.
    """
    groups: dict[int, list[images.Listener]] = {}
    for each in images.listeners(files):
        groups.setdefault(each.port, []).append(each)
    ports = {old: asked.get(old, old) for old in groups}
    for old, new in asked.items():
        if old not in ports:
            has = ", ".join(map(str, ports)) or "none"
            raise UsageError(f"The snapshot has no port {old}. It has: {has}.")
        if not 0 <= new <= _LAST_PORT or (new and [*ports.values()].count(new) > 1):
            raise UsageError(f"Port {old} cannot become {new}. Choose another.")
    for old in sorted(groups, key=lambda old: not ports[old]):
        group, is_inner = groups[old], bool(asked) and old not in asked
        moves = is_inner and can_move and all(each.kind == socket.SOCK_STREAM for each in group)
        try:
            try:
                ports[old] = _take(stack, group, ports[old], shares=not moves)
            except OSError:
                if not moves:
                    raise
                ports[old] = _take(stack, group, 0, shares=False)
        except OSError as error:
            raise InUse(
                f"It cannot listen on port {ports[old]} of {group[0].address}: {error.strerror}. "
                f"Give this replica another port in place of {old}."
                + (f" If its own processes dial that port, {_NEEDS_SHIM}" * (not can_move)),
                options=["port"],
            ) from None
    return ports


def for_connections(files: CriuImage, ports: Mapping[int, int]) -> dict[int, tuple[int, int]]:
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


def new_names(names: Iterable[bytes], replica_id: str) -> dict[bytes, bytes]:
    """Return a path in the replica's own /dev/shm for each name."""
    return {old: f"{mounts.MARK}-{replica_id}-socket-{n}".encode() for n, old in enumerate(names)}


def as_listed(name: bytes) -> str:
    """Return a socket's name as /proc/net/unix spells it."""
    return name.replace(b"\0", b"@").decode(errors="replace")


def names_to_move(
    stack: ExitStack, files: CriuImage, is_sealed: bool, can_move: bool
) -> list[bytes]:
    """Return the socket names that it cannot have. CRIU would take them from their owner."""
    rows = (line.split(None, 7) for line in procfs.lines("/proc/net/unix")[1:])
    taken, found = {row[7] for row in rows if len(row) > 7}, []
    for name, (kind, path) in images.socket_names(files).items():
        folder = os.path.dirname(path)
        moves = can_move and kind != socket.SOCK_DGRAM  # datagrams are sent without `connect`
        if is_sealed and folder == mounts.SHARED_MEMORY:
            continue
        if as_listed(name) in taken or not reserve(stack, name):
            if not moves:
                raise InUse(
                    f"Its Unix socket {printable(as_listed(name))} is in use. Stop the program "
                    "that has it, or start this replica in a container of its own."
                    + f" Or {_NEEDS_SHIM}"
                    * (not can_move),
                )
            found.append(name)
        elif moves and folder and not os.path.isdir(folder):
            found.append(name)
    return found


def routes_for(
    files: CriuImage, ports: Mapping[int, int], names: Mapping[bytes, bytes]
) -> list[Redirection]:
    """Return the routes that lead a replica to its own listeners."""
    moved = (each for each in images.listeners(files) if ports[each.port] != each.port)
    return [
        *(routes.for_port(each.address, each.port, ports[each.port]) for each in moved),
        *(routes.for_name(old, new) for old, new in names.items()),
    ]
