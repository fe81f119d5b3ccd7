"""What the steps need besides for processes that share GPU memory, and so wait for each other."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ckptscope.checkpoint.shim import channel, orders
from ckptscope.checkpoint.transition import parallel
from ckptscope.checkpoint.transition.member import Member
from ckptscope.errors import Error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.checkpoint.shim.status import ShimStatus

_SHORTEST_TRY_MS = 100


def statuses(
    members: Sequence[Member], give_up: Callable[[], bool], thorough: bool = False
) -> dict[int, ShimStatus | None]:
    """Return what each shim says, by pid. A `thorough` one also looks for outsiders.

    One that cannot be asked counts as none. The step that follows meets the same failure.
    """

    def ask(member: Member) -> ShimStatus | None:
        with suppress(Error, OSError):
            try:
                wanted = [orders.FIND_OUTSIDERS] if thorough else []
                return channel.ask_by(member.client, *wanted, give_up=give_up)
            except channel.OrderFailed as failure:  # a snapshot's shim may be older than that order
                return failure.status
        return None

    found = parallel.ask_each(members, ask) if thorough and members[1:] else map(ask, members)
    return {member.pid: shim for member, shim in zip(members, found, strict=True)}


def share_memory(members: Sequence[Member], give_up: Callable[[], bool]) -> bool:
    shims = statuses(members, give_up).values() if members[1:] else ()
    return any(shim and shim.sharing.owners for shim in shims)


def lock_timeouts(timeout_ms: int) -> Iterator[int]:
    """Yield the timeout of each try at locking all ranks, until `timeout_ms` is spent, unless 0.

    A rank whose kernel waits for one that is locked already never locks, and only another try
    helps. A rank with a long kernel needs a long try. So the tries go 1, 2, 1, 4, 1, 2, 1, 8, and
    each length gets the same share of the time.
    """
    deadline = time.monotonic() + timeout_ms / 1000
    for number in itertools.count(1):
        length = _SHORTEST_TRY_MS * (number & -number)
        left_ms = int((deadline - time.monotonic()) * 1000)
        if timeout_ms and left_ms <= 0 and number > 1:
            return
        yield max(1, min(length, left_ms)) if timeout_ms else length
