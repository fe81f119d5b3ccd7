"""Passing one machine's servers from a running gateway to its successor.

1. The old one lets its moves end, begins no more, and sends the folder of records with its lock.
2. The new one adopts the servers, and says so. If it hangs up instead, the old one carries on.
3. The old one lists its requests in flight, so that their servers stay on the GPU. From then on it
   still passes on its own clients' requests, but asks the new one for each lease.
"""

import asyncio
import itertools
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ckptscope.errors import Error
from ckptscope.serving.exchange import Rejected
from ckptscope.serving.machine.admissions import Admissions
from ckptscope.serving.machine.channel import Channel, Door, Message
from ckptscope.serving.machine.lease import Lease
from ckptscope.serving.machine.mover import Mover
from ckptscope.serving.machine.records import Records, ServerRecord
from ckptscope.serving.machine.watchdog import Watchdog

_ADOPTION_S = 60.0  # no model can be swapped in meanwhile


class Successor:
    """The old gateway's side. `on_done` is called once the servers are no longer ours."""

    def __init__(
        self, mover: Mover, watchdog: Watchdog, admissions: Admissions, on_done: Callable[[], None]
    ) -> None:
        self._mover, self._watchdog, self._admissions = mover, watchdog, admissions
        self._on_done = on_done
        self.address = secrets.token_hex(16)
        self.channel: Channel | None = None  # once it has taken over
        self._door = Door(self.address)
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Message | None]] = {}
        self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        self._task.cancel()
        self._door.close()
        if self.channel:
            self.channel.close()

    async def _run(self) -> None:
        while not self.channel:
            await self._hand_over(await self._door.accept())
        self._door.close()
        while message := await self.channel.receive():
            if (answer := self._asked.pop(message["number"], None)) and not answer.done():
                answer.set_result(message)
        for answer in self._asked.values():
            if not answer.done():
                answer.set_result(None)

    async def _hand_over(self, channel: Channel) -> None:
        site = self._mover.site
        site.is_paused = True
        try:
            while not (self._mover.is_still and self._watchdog.is_still) and not channel.is_closed:
                await asyncio.sleep(0.01)
            site.records.flush()
            for record in site.records.unwritten():
                channel.send("record", record=record._asdict())
            channel.send("folder", [site.records.lock], path=str(site.records.folder))
            async with asyncio.timeout(_ADOPTION_S):
                await channel.expect("adopted")
            self._commit(channel)
        except (Error, TimeoutError):
            site.notice("A new gateway began to take over and did not finish, so this one goes on.")
        finally:
            if not self.channel:
                channel.close()
                site.is_paused = False
                self._mover.plan()

    def _commit(self, channel: Channel) -> None:
        self.channel = channel
        for lease in self._admissions.leases:
            channel.send("held", number=(number := next(self._numbers)), pid=lease.pid)
            lease.release = partial(self._release, number)
        channel.send("yours")
        self._admissions.redirect(self._admit)
        self._on_done()

    def _release(self, number: int, timed_out: bool) -> None:
        assert self.channel
        self.channel.send("release", number=number, timed_out=timed_out)

    async def _admit(self, name: str, conversation: str | None, wakes: bool) -> Lease:
        assert self.channel
        number, message = next(self._numbers), None
        if not self.channel.is_closed:
            answer = self._asked[number] = asyncio.get_running_loop().create_future()
            asked = {"model": name, "conversation": conversation and conversation[:1024]}
            self.channel.send("admit", number=number, wakes=wakes, **asked)
            try:
                message = await answer
            except asyncio.CancelledError:
                self._asked.pop(number, None)
                self._release(number, False)
                raise
        if not message:
            raise Rejected("draining", "The gateway is stopping.", 1)
        if message["kind"] == "rejected":
            raise Rejected(*message["why"])
        address = message["pid"], message["port"], message["key"]
        return Lease(name, *address, message["timeout"], partial(self._release, number))


class Predecessor:
    """The new gateway's side."""

    def __init__(self, address: str) -> None:
        if not (channel := Channel.to(address)):
            raise Error("The running gateway has ended in the middle of the hand-over. Try again.")
        self._channel = channel
        self._leases: dict[int, Lease] = {}
        self._waiting: dict[int, asyncio.Task[None]] = {}
        self._task: asyncio.Task[None] | None = None

    @property
    def requests(self) -> int:
        """How many of its requests we hold, or have yet to admit."""
        return len(self._leases) + len(self._waiting)

    @property
    def is_there(self) -> bool:
        return not self._channel.is_closed

    async def records(self) -> Records:
        """Return its folder, once it has let its moves end."""
        unwritten = []
        while (message := await self._channel.expect("record", "folder"))["kind"] == "record":
            unwritten.append(ServerRecord(**message["record"]))
        records = Records(Path(message["path"]), message["fds"][0])
        for record in unwritten:
            records.write(record)
        return records

    async def take_over(self, admissions: Admissions) -> None:
        """Say that its servers are adopted, and hold them for its requests from now on."""
        self._channel.send("adopted")
        while (message := await self._channel.expect("held", "yours"))["kind"] == "held":
            if lease := admissions.hold(message["pid"]):
                self._leases[message["number"]] = lease
        self._task = asyncio.create_task(self._serve(admissions))

    def close(self) -> None:
        self._channel.close()

    async def _serve(self, admissions: Admissions) -> None:
        while message := await self._channel.receive():
            if message["kind"] == "admit":
                self._waiting[message["number"]] = asyncio.create_task(
                    self._admit(admissions, message)
                )
            else:
                self._release(message["number"], message["timed_out"])
        for number in [*self._waiting, *self._leases]:
            self._release(number, False)

    def _release(self, number: int, timed_out: bool) -> None:
        if task := self._waiting.pop(number, None):
            task.cancel()
        if lease := self._leases.pop(number, None):
            lease.release(timed_out)

    async def _admit(self, admissions: Admissions, asked: Message) -> None:
        number = asked["number"]
        try:
            lease = await admissions.admit(asked["model"], asked["conversation"], asked["wakes"])
        except Rejected as rejected:
            self._channel.send("rejected", number=number, why=rejected.args)
        else:
            self._leases[number] = lease
            address = {"pid": lease.pid, "port": lease.port, "key": lease.key}
            self._channel.send("lease", number=number, timeout=lease.timeout, **address)
        finally:
            self._waiting.pop(number, None)
