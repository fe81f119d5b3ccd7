"""How a new gateway finds the running one, and gets its listening socket.

Both hold that socket for a moment, so no connection is refused. The servers go over separately,
machine by machine: see `machine/succession.py`.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ckptscope.errors import Error
from ckptscope.serving.config import Config
from ckptscope.serving.exchange import Backend, Directions
from ckptscope.serving.listening import Address
from ckptscope.serving.machine import records
from ckptscope.serving.machine.channel import VERSION, Channel, Door

_ANSWER_S = 30.0


def _addresses(config: Config, host: str, port: int) -> list[str]:
    """A gateway is found by its file or, since a new release may bring a new one, by its port."""
    return [f"file-{records.digest(config.path)}", *([f"at-{host[:48]}-{port}"] if port else [])]


class Inheritance(NamedTuple):
    """What the running gateway offers. It goes on serving until `accept`."""

    channel: Channel
    listener: socket.socket
    directions: Directions
    pid: int

    async def accept(self) -> None:
        """Say that we serve, and wait until it has made way."""
        self.channel.send("serving")
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_S):
                await self.channel.receive()
        self.channel.close()


async def ask(config: Config, address: Address, is_cluster: bool) -> Inheritance | None:
    """Ask the gateway that serves this file or address to hand over. Return None if none runs."""
    channels = filter(None, map(Channel.to, _addresses(config, *address.parts[:2])))
    if not (channel := next(channels, None)):
        return None
    channel.send("take over", version=VERSION, cluster=is_cluster)
    try:
        async with asyncio.timeout(_ANSWER_S):
            offer = await channel.expect("offer")
    except TimeoutError:
        raise Error("The running gateway does not answer. Stop it, and start afresh.") from None
    return Inheritance(
        channel, socket.socket(fileno=offer["fds"][0]), offer["machines"], offer["pid"]
    )


class Vacancy:
    """Waits for a new gateway. Once the servers are gone, `on_done` is told whether it serves."""

    def __init__(
        self,
        config: Config,
        listener: socket.socket,
        backend: Backend,
        is_cluster: bool,
        on_done: Callable[[bool], None],
    ) -> None:
        self._listener, self._backend, self._is_cluster = listener, backend, is_cluster
        self._on_done = on_done
        self._doors = []
        for address in _addresses(config, *listener.getsockname()[:2]):
            with suppress(OSError):  # the same file is served under another XDG_STATE_HOME
                self._doors.append(Door(address))
        self._tasks = [asyncio.create_task(self._wait_at(door)) for door in self._doors]
        self._one_at_a_time = asyncio.Lock()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for door in self._doors:
            door.close()

    async def _wait_at(self, door: Door) -> None:
        while True:
            channel = await door.accept()
            try:
                async with self._one_at_a_time:
                    is_serving = await self._offer(channel)
                    if is_serving or (self._backend.has_handed_over() and not self._is_cluster):
                        self.close()
                        return self._on_done(is_serving)
            finally:
                channel.close()

    async def _offer(self, channel: Channel) -> bool:
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(_ANSWER_S):
                asked = await channel.expect("take over")
            if asked["version"] != VERSION:
                channel.send("refused", why="It is of another release. Stop it, and start afresh.")
            elif asked["cluster"] != self._is_cluster:
                channel.send("refused", why="Only one of the two uses Ray. Stop it first.")
            else:
                machines = await self._backend.offer()
                channel.send("offer", [self._listener.fileno()], machines=machines, pid=os.getpid())
                await channel.expect("serving")
                return True
        return False
