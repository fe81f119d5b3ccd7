"""What an operation did, and how long it took."""

from __future__ import annotations

from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.host.cheap_typing import NamedTuple


class MemberResult(NamedTuple):
    """Where an operation left one process.

    `error` and `code` describe its first failure, and are None if it had none. `steps` has the
    seconds that it spent in each step, such as `lock` and `checkpoint`.
    """

    pid: int
    state: State
    error: str | None
    code: str | None
    steps: dict[str, float]


class Result(NamedTuple):
    """The outcome of one operation, such as `suspend`, on one process or a job.

    `seconds` is the whole of it. `steps` has the seconds of each step across all the `members`,
    and under `wait` those spent waiting for other clients and for room.
    """

    operation: str
    seconds: float
    steps: dict[str, float]
    members: tuple[MemberResult, ...]
