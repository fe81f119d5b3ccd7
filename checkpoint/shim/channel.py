"""The one way to talk to the shim inside a process.

A message rides in the unused tail of a get-state command, and the shim's reply follows the
driver's. So it needs the same permission as a checkpoint, and is harmless without a shim.
`shims/control/` is the other end.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.pipe import Connection, GiveUp
from ckptscope.checkpoint.driver.protocol import COMMAND_SIZE, Op, command
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.host import procfs
from ckptscope.errors import Error, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.checkpoint.shim.codes import Code
    from ckptscope.checkpoint.shim.orders import Order
    from ckptscope.checkpoint.shim.status import ShimStatus

LIBRARY = "libckptscope.so"
OFFSET = 16
MAGIC = b"ckptscope1\0"
REPLY_MAGIC = b"ckptscope2\0"
MORE = b"+\0"
PAGE_HEADER = struct.Struct("<QQ")  # the whole reply's length, and this page's offset in it
_ROOM = COMMAND_SIZE - OFFSET - len(MAGIC) - 1


class OrderFailed(Error):
    """A shim did not carry out an order. Those before it were carried out, and none after it.

    `kind` is its code, `why` its reason in words, and `status` the rest of its reply.
    """

    def __init__(self, pid: int, name: str, kind: Code, why: str, status: ShimStatus) -> None:
        super().__init__(f"Process {pid} did not carry out {name}: {why}.", pids=[pid])
        self.kind, self.why, self.status = kind, why, status


def is_loaded(pid: int) -> bool:
    return procfs.mapped_file(pid, LIBRARY) is not None


def ask(pid: int, *orders: Order, give_up: GiveUp | None = None) -> ShimStatus | None:
    """Have the orders carried out in turn, and return the status. None: no shim answered.

    Raises `OrderFailed`, also for an order that this shim does not know.
    """
    from ckptscope.checkpoint.shim import status

    messages = [*_messages(orders)]
    with Connection(pid, give_up) as connection:
        if not is_loaded(pid):
            return None
        # The first protocol would ignore what it does not know, and do the rest.
        if later := _beyond_version_1(orders):
            messages.insert(0, [])
        for message in messages:
            if (fields := _exchange(pid, connection, message)) is None:
                return None
            found = status.parse(fields)
            if failure := status.failure(fields) or status.unknown_order(found, later):
                raise OrderFailed(pid, *failure, found)
    return found


def ask_by(client: Client, *orders: Order, give_up: GiveUp | None = None) -> ShimStatus | None:
    """The same as `ask`, but None also if the client may not use the pipe."""
    if client.backend != "pipe" or not is_loaded(client.pid):
        return None
    return ask(client.pid, *orders, give_up=give_up)


def refined(state: State, shim: ShimStatus | None) -> State:
    """Return what the driver's `state` comes to, given what the shim knows."""
    if shim and state == State.LOCKED and shim.direct.parked:
        return State.PARKED
    if shim and state == State.CHECKPOINTED and shim.guard.ruined:
        return State.FAILED
    return state


def _beyond_version_1(orders: Sequence[Order]) -> list[Order]:
    if not orders:  # as in most messages, which are spared the import
        return []
    from ckptscope.checkpoint.shim import version_1

    return [order for order in orders if order.name not in version_1.FEATURES]


def _item(order: Order) -> bytes:
    return os.fsencode(f"{order.name}={order.argument}\0")


def _messages(orders: Sequence[Order]) -> Iterator[list[Order]]:
    """Split the orders into as few messages as hold them, and at least one."""
    message: list[Order] = []
    used = 0
    for order in orders:
        item = _item(order)
        if len(item) > _ROOM or item.count(0) > 1:
            raise UsageError(
                f"The value for {order.name} is too long for the shim, or has a NUL in it. "
                "Use a shorter one."
            )
        if used + len(item) > _ROOM:
            yield message
            message, used = [], 0
        message.append(order)
        used += len(item)
    yield message


def _send(connection: Connection, items: bytes) -> bytes:
    message = command(Op.GET_STATE)[:OFFSET] + MAGIC + items
    return connection.ask(message.ljust(COMMAND_SIZE, b"\0"))[2]


def _fields(reply: bytes) -> dict[str, str]:
    items = (item.partition("=") for item in os.fsdecode(reply).split("\0"))
    return {key: value for key, _, value in items}


def _exchange(pid: int, connection: Connection, orders: Sequence[Order]) -> dict[str, str] | None:
    """Send one message, and return the fields of its whole reply."""
    page = _send(connection, b"".join(map(_item, orders)))
    if page.startswith(MAGIC):  # in the first protocol, a reply began as a message does
        from ckptscope.checkpoint.shim import version_1

        return version_1.upgraded(_fields(page.removeprefix(MAGIC)), orders)
    if not page.startswith(REPLY_MAGIC):
        return None
    reply = b""
    while True:
        length, offset = PAGE_HEADER.unpack_from(page, len(REPLY_MAGIC))
        if not length or offset != len(reply):
            raise Error(
                f"The shim in process {pid} had no room for its reply. Its memory may be short, "
                "or too many clients are asking at once. Try again."
            )
        reply += page[len(REPLY_MAGIC) + PAGE_HEADER.size :]
        if len(reply) >= length:
            return _fields(reply)
        page = _send(connection, MORE)
