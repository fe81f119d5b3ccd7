"""What the scheduler knows of each model, and the words in which it gives and takes news."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from ckptscope.serving.config import Model

Ticket = Hashable  # stands for one request


class Tier(IntEnum):
    """Where a model is. The higher the tier, the sooner it can answer."""

    STOPPED = 0
    STORE = 1  # its process lives, and its image is on disk
    HOST = 2  # its image is in host RAM
    PARKED = 3  # likewise, but its CUDA context is still on the GPU
    RUNNING = 4

    @property
    def word(self) -> str:
        return self.name.lower()


class Move(NamedTuple):
    """An order to take a model to another tier. One from running to running is a chore."""

    model: str
    source: Tier
    target: Tier
    gpus: tuple[int, ...]
    why: str
    keep_copy: bool = False  # of a chore: make the host's copy of its memory, or else drop it


class Outcome(NamedTuple):
    """Where a move left a model, and what was measured on the way. None is not measured."""

    tier: Tier
    size: int | None = None  # on each of its GPUs, when it runs
    context: int | None = None  # on each of its GPUs, when it is parked
    host: int | None = None  # its image or kept copy, now
    error: str | None = None
    no_room: bool = False
    estimated: bool = False  # `size` is the fall in free memory, so anything beside it blurs it


class Refusal(NamedTuple):
    """Why a request will not be served."""

    code: str
    message: str
    retry_after: float = 1


@dataclass
class Plan:
    """What to do now, and when to plan again if nothing else happens first."""

    moves: list[Move] = field(default_factory=list)
    admitted: list[Ticket] = field(default_factory=list)
    refused: list[tuple[Ticket, Refusal]] = field(default_factory=list)
    wake_at: float = math.inf

    def wake_by(self, moment: float) -> None:
        self.wake_at = min(self.wake_at, moment)


@dataclass(eq=False)
class Tenant:
    """One model on one machine."""

    model: Model
    size: int | None  # on each of its GPUs when it runs: the most that was declared or seen
    tier: Tier = Tier.STOPPED
    move: Move | None = None
    gpus: tuple[int, ...] = ()  # fixed for the life of its process
    claim: int = 0  # on each of its GPUs, while it is on its way in
    context: int = 0
    host: int = 0
    image: int | None = None  # what it last took of host RAM when it was off the GPU
    image_guess: int = 0  # until then
    alone: bool = False  # it did not fit beside others, so its next try gets the GPUs to itself

    queue: dict[Ticket, float] = field(default_factory=dict)  # oldest first, with arrival times
    in_flight: int = 0
    draining: bool = False  # it must leave, so it takes no further request
    preload: bool = False
    revive: bool = False  # it crashed, and starts again when there is room to spare

    last_used: float = -math.inf
    started_at: float = 0
    arrived_at: float = -math.inf  # on the GPU
    moving_since: float = 0
    swap_s: float = 0  # how long it last took to come back to the GPU
    failures: int = 0  # crashes and failed starts in a row
    stumbles: int = 0  # failed moves in a row that left its process alive
    not_before: float = -math.inf
    error: str | None = None

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def heading(self) -> Tier:
        """The tier that it will be in once its move, if any, is over."""
        return self.move.target if self.move else self.tier

    @property
    def is_idle(self) -> bool:
        return not self.in_flight and not self.queue

    def gpu_bytes(self, tier: Tier) -> int:
        """What it takes of each of its GPUs in that tier."""
        if tier == Tier.RUNNING:
            return (self.size or 0) if self.tier == Tier.RUNNING else self.claim
        return self.context if tier == Tier.PARKED else 0

    @property
    def image_bytes(self) -> int:
        """What it is expected to take of host RAM once it is off the GPU."""
        return self.image_guess if self.image is None else self.image

    @property
    def whole_bytes(self) -> int:
        """What it takes of all its GPUs together, which no image exceeds."""
        return (self.size or 0) * len(self.gpus)

    @property
    def host_bytes_soon(self) -> int:
        """What it will take of host RAM once its move, if any, is over."""
        if not (move := self.move):
            return self.host
        if move.target <= Tier.STORE:
            return 0
        if move.source == move.target:
            return self.image_bytes if move.keep_copy else 0
        return self.host if move.source == Tier.STOPPED else max(self.host, self.image_bytes)
