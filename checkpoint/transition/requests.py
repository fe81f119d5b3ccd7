"""What an operation was asked to do. These go into the journal, so they hold only literals."""

from __future__ import annotations

from ckptscope.checkpoint.host.cheap_typing import NamedTuple


class Suspend(NamedTuple):
    """`Job.suspend` explains the fields."""

    force: bool = False
    keep_context: bool = False
    store: str | None = None
    free: int | None = None  # the bytes that the members give back among them; None: all


class Resume(NamedTuple):
    """`Job.resume` explains the fields."""

    pairs: dict[bytes, bytes]  # the device map
    force: bool = False
    wait_s: float = 0
    overlap: bool = False


class OneStep(NamedTuple):
    """A step that was asked for by itself, and so has nothing left to finish or to undo."""

    name: str


Request = Suspend | Resume | OneStep
