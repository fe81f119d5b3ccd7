"""TCP connections in a dump. Those inside the tree are kept, and all others are closed."""

import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from ckptscope.snapshots.criu import fields as f
from ckptscope.snapshots.criu.wire import HEAD_BYTES, CriuImage, Message
from ckptscope.store import formats

STREAM = "tcp-stream-"  # how the names of the images with a connection's state begin
_SEQUENCE_NUMBERS = 1 << 32


class End(NamedTuple):
    address: str  # an IPv4 address is written as one, also where an IPv6 socket has it
    port: int


class Half(NamedTuple):
    """One of a connection's two sockets."""

    file_id: int
    inode: int
    ours: End
    theirs: End


def address_of(inet: Message, field: int, path: Path) -> str:
    words = inet.numbers(field)
    try:
        return socket.inet_ntop(inet.number(f.INET_FAMILY), struct.pack(f"<{len(words)}I", *words))
    except (ValueError, OverflowError, struct.error):
        raise formats.damage(path, "has a socket with an unknown address") from None


def unmapped(address: str | bytes) -> str:
    found = ip_address(address)
    return str(found.ipv4_mapped or found if isinstance(found, IPv6Address) else found)


def _is_connection(inet: Message) -> bool:
    return inet.number(f.INET_PROTOCOL) == socket.IPPROTO_TCP and inet.number(f.INET_PEER_PORT) > 0


def _established(files: CriuImage) -> Iterator[Half]:
    for file in files.messages:
        inet = file.inner(f.AS_INET)
        if _is_connection(inet) and inet.number(f.INET_STATE) == f.TCP_ESTABLISHED:
            ours, theirs = (
                End(unmapped(address_of(inet, address, files.path)), inet.number(port))
                for address, port in (
                    (f.INET_ADDRESS, f.INET_PORT),
                    (f.INET_PEER_ADDRESS, f.INET_PEER_PORT),
                )
            )
            yield Half(file.number(f.ID), inet.number(f.INET_INODE), ours, theirs)


def inside(files: CriuImage) -> list[tuple[Half, Half]]:
    """Return the connections of which the tree has both sockets, each once."""
    halves = {(half.ours, half.theirs): half for half in _established(files)}
    return [
        (half, halves[theirs, ours])
        for (ours, theirs), half in halves.items()
        if ours <= theirs and (theirs, ours) in halves
    ]


class _Stream:
    """A socket's image: one message, then the bytes that it has yet to read and to send."""

    def __init__(self, folder: Path, half: Half) -> None:
        self.path = folder / f"{STREAM}{half.inode:x}.img"
        data, start = self.path.read_bytes(), HEAD_BYTES + 4
        end = start + int.from_bytes(data[HEAD_BYTES:start], "little")
        self.head, self.state = data[:HEAD_BYTES], Message(data[start:end])
        middle = end + self.state.number(f.STREAM_UNREAD)
        self.unread, self.unsent = data[end:middle], data[middle:]

    def receive_from(self, peer: "_Stream") -> None:
        """Write the image as if all that the peer has sent had arrived, and all of ours too."""
        last = peer.state.number(f.STREAM_SEND_END)
        missing = (last - self.state.number(f.STREAM_RECEIVE_END)) % _SEQUENCE_NUMBERS
        if missing > len(peer.unsent):
            raise Unsettled
        unread = self.unread + peer.unsent[len(peer.unsent) - missing :]
        state = self.state.changed(
            {
                f.STREAM_UNREAD: len(unread),
                f.STREAM_RECEIVE_END: last,
                f.STREAM_UNACKNOWLEDGED: 0,
                f.STREAM_UNSENT: 0,
            }
        )
        body = bytes(state)
        self.path.write_bytes(self.head + len(body).to_bytes(4, "little") + body + unread)


class Unsettled(Exception):
    """Data moved between a connection's sockets while they were dumped, one after the other."""


def settle(folder: Path, keep: bool) -> None:
    """Close the connections that lead outside, and without `keep` all of them.

    Those that are kept get nothing left to send. We do not touch the firewall, so a packet that
    reached the other socket's port before that was restored would reset the connection.
    """
    files = CriuImage(folder / f.FILES)
    kept: dict[int, Path] = {}
    for halves in inside(files) if keep else ():
        one, other = streams = [_Stream(folder, half) for half in halves]
        one.receive_from(other)
        other.receive_from(one)
        kept |= {half.file_id: stream.path for half, stream in zip(halves, streams, strict=True)}

    def closed(file: Message) -> Message:
        inet = file.inner(f.AS_INET)
        if not _is_connection(inet) or file.number(f.ID) in kept:
            return file
        unbound = {f.INET_PORT: 0, f.INET_PEER_PORT: 0, f.INET_STATE: f.TCP_CLOSE}
        return file.changed({f.AS_INET: inet.changed({**unbound, f.INET_SHUTDOWN: f.SHUT_BOTH})})

    files.write(map(closed, files.messages))
    for path in {*folder.glob(f"{STREAM}*")} - {*kept.values()}:
        path.unlink()
