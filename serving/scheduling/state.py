"""The words in which the scheduler gives orders and takes news."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ckptscope.serving.scheduling.instance import Instance

Ticket = Hashable  # stands for one request


class Tier(IntEnum):
    """Where an instance is. The higher the tier, the sooner it can answer."""

    STOPPED = 0
    STORE = 1  # its process lives, and its image is on disk
    HOST = 2  # its image is in host RAM
    PARKED = 3  # likewise, but its CUDA context is still on the GPU
    RUNNING = 4

    @property
    def word(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Limits:
    """What one machine's scheduler must keep to."""

    headroom: int  # left free on each GPU, for the driver to work in
    host_ram: int
    has_store: bool = False
    turn: float | None = None
    max_queue: int = 1024
    head_start: float = 120  # seconds of waiting that one step of priority is worth


class Share(NamedTuple):
    """How many of a model's replicas a machine is to run."""

    least: int  # kept even while nobody asks
    most: int
    wanted: int = 0  # to run now, for requests that wait at a cluster's router


class Eviction(IntEnum):
    """Whom an instance may send away to get in."""

    NOBODY = 0
    IDLE = 1
    ANYBODY = 2


class Move(NamedTuple):
    """An order to take an instance to another tier. One from running to running is a chore."""

    instance: "Instance"
    source: Tier
    target: Tier
    gpus: tuple[int, ...]
    why: str
    keep_copy: bool = False  # of a chore: make the host's copy of its memory, or else drop it
    holds: int | None = None  # of a park in part: the most that it may still hold on each GPU
    overlaps: bool = False  # it comes in while those who make room for it are still leaving
    is_awaited: bool = False  # of a park: such a newcomer takes each piece that it frees

    @property
    def is_chore(self) -> bool:
        return self.source == self.target == Tier.RUNNING

    @property
    def model(self) -> str:
        return self.instance.model.name


class Pieces(NamedTuple):
    """The bytes on each of its GPUs that an instance can give up piece by piece."""

    movable: int
    dead: int = 0  # of those, a cache that is dropped, and so costs nothing to bring back
    were_written: bool = False  # the host's copy lacked some of what left in its last park


class Outcome(NamedTuple):
    """Where a move left an instance, and what was measured on the way. None is not measured."""

    tier: Tier
    size: int | None = None  # on each of its GPUs, when it runs
    context: int | None = None  # on each of its GPUs, when it is wholly parked
    host: int | None = None  # its image or kept copy, now
    error: str | None = None
    no_room: bool = False
    estimated: bool = False  # `size` is the fall in free memory, so anything beside it blurs it
    must_stop: bool = False  # it cannot be swapped: it is in a container, or has no shim
    pieces: Pieces | None = None  # None: it can only leave whole


class Refusal(NamedTuple):
    """Why a request will not be served."""

    code: str
    message: str
    retry_after: float = 1


@dataclass
class Plan:
    """What to do now, and when to plan again if nothing else happens first."""

    moves: list[Move] = field(default_factory=list)
    admitted: list[tuple[Ticket, "Instance"]] = field(default_factory=list)
    refused: list[tuple[Ticket, Refusal]] = field(default_factory=list)
    wake_at: float = math.inf

    def wake_by(self, moment: float) -> None:
        self.wake_at = min(self.wake_at, moment)
