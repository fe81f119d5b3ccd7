"""A private line between two gateways of one user: JSON messages, which can carry descriptors.

Its addresses are in the abstract namespace, so it needs no folder and leaves nothing behind.
"""

import asyncio
import json
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

from ckptscope.errors import Error

VERSION = 1  # of all that gateways say to each other
_LONGEST = 64 << 10

Message = dict[str, Any]


def _socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.setblocking(False)
    return made


def _path(address: str) -> str:
    return f"\0ckptscope-serve-{os.geteuid()}-{address}"


def _is_ours(peer: socket.socket) -> bool:
    _, uid, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


class Channel:
    """Messages arrive whole and in order. Sending never waits, and fails only by an end of them."""

    def __init__(self, peer: socket.socket) -> None:
        self._peer, self._loop = peer, asyncio.get_running_loop()
        self._outbox: deque[tuple[bytes, Sequence[int]]] = deque()
        self._inbox: asyncio.Queue[Message | None] = asyncio.Queue()
        self._loop.add_reader(peer, self._read)

    @classmethod
    def to(cls, address: str) -> "Channel | None":
        """Return a line to the gateway of ours that listens there, if one does."""
        peer = _socket()
        if not peer.connect_ex(_path(address)) and _is_ours(peer):
            return cls(peer)
        peer.close()
        return None

    @property
    def is_closed(self) -> bool:
        return self._peer.fileno() < 0

    def send(self, kind: str, fds: Sequence[int] = (), /, **fields: Any) -> None:
        if not self.is_closed:
            self._outbox.append((json.dumps({"kind": kind, **fields}).encode(), fds))
            self._write()

    async def receive(self) -> Message | None:
        """Return the next message, with its descriptors as `fds`, or None after the last."""
        if (message := await self._inbox.get()) is None:
            self._inbox.put_nowait(None)
        return message

    async def expect(self, *kinds: str) -> Message:
        """Return the next message, which must be of one of those kinds."""
        message = await self.receive()
        if not message or message["kind"] not in kinds:
            why = message.get("why", "It is of another release.") if message else "It has hung up."
            raise Error(f"The other gateway does not go on with the hand-over. {why}")
        return message

    def close(self) -> None:
        if not self.is_closed:
            self._loop.remove_reader(self._peer)
            self._loop.remove_writer(self._peer)
            self._peer.close()
            self._inbox.put_nowait(None)

    def _read(self) -> None:
        try:
            raw, fds, _, _ = socket.recv_fds(self._peer, _LONGEST, 4)
            for fd in fds:
                os.set_inheritable(fd, False)
            self._inbox.put_nowait(json.loads(raw) | {"fds": fds})
        except BlockingIOError:
            pass
        except (OSError, ValueError):
            self.close()

    def _write(self) -> None:
        try:
            while self._outbox:
                raw, fds = self._outbox[0]
                socket.send_fds(self._peer, [raw], fds)
                self._outbox.popleft()
            self._loop.remove_writer(self._peer)
        except BlockingIOError:
            self._loop.add_writer(self._peer, self._write)
        except OSError:  # the reader sees the end, after what the other side had still sent
            self._outbox.clear()
            self._loop.remove_writer(self._peer)


class Door:
    """Where a gateway waits for another. It raises `OSError` if the address is taken."""

    def __init__(self, address: str) -> None:
        self._listener = _socket()
        try:
            self._listener.bind(_path(address))
            self._listener.listen()
        except OSError:
            self._listener.close()
            raise

    async def accept(self) -> Channel:
        while True:
            peer, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            if _is_ours(peer):
                return Channel(peer)
            peer.close()

    def close(self) -> None:
        if self._listener.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
