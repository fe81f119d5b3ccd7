"""What the scheduler knows of one replica of a model."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckptscope.serving.config import Model
from ckptscope.serving.scheduling.state import Eviction, Move, Pieces, Tier

if TYPE_CHECKING:
    from ckptscope.serving.scheduling.pool import Pool


@dataclass(eq=False, repr=False)
class Instance:
    """A place for one server of a model. It outlasts the process, and so remembers its crashes."""

    pool: "Pool"
    model: Model
    number: int
    size: int | None = None  # on each of its GPUs when it runs: as declared, or its recent peak
    peak_at: float = -math.inf
    measured: int | None = None  # on each of its GPUs, when it was last seen running
    tier: Tier = Tier.STOPPED
    move: Move | None = None
    gpus: tuple[int, ...] = ()  # fixed for the life of its process
    reserved: int = 0  # on each of its GPUs, while it is on its way in
    context: int = 0
    pieces: Pieces | None = None
    host: int = 0
    image: int | None = None  # what it last took of host RAM when it was off the GPU
    image_guess: int = 0  # until then
    alone: bool = False  # it did not fit beside others, so its next try gets the GPUs to itself
    must_stop: bool = False  # it can leave the GPU only by stopping

    in_flight: int = 0
    asked: bool = False  # waiting requests count on it
    evicts: Eviction = Eviction.NOBODY
    draining: bool = False  # it must make room, so it takes no further request
    spare: bool = False  # its model has more replicas running than it needs
    retiring: str | None = None  # why it takes no further request, and stops after its last
    preload: bool = False
    revive: bool = False  # it crashed, and starts again when there is room to spare

    last_used: float = -math.inf
    started_at: float = 0
    arrived_at: float = -math.inf  # on the GPU
    moving_since: float = 0
    copied_at: float = -math.inf  # when its memory was last copied ahead
    changes: int = 0  # counts the beginnings and ends of its moves, to tell stale news by
    swap_s: float = 0  # how long it last took to come back to the GPU
    failures: int = 0  # crashes and failed starts in a row
    failed_moves: int = 0  # in a row, that left its process alive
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
    def is_running(self) -> bool:
        return self.tier == self.heading == Tier.RUNNING

    @property
    def is_idle(self) -> bool:
        return not self.in_flight and not self.asked

    @property
    def is_kept(self) -> bool:
        """Whether it belongs on the GPU even while nobody asks for it."""
        return self.number < self.pool.least and not self.retiring

    @property
    def is_pinned(self) -> bool:
        return self.model.pin and self.is_kept

    @property
    def has_place(self) -> bool:
        """Whether it can take one more request now."""
        most = self.model.concurrency
        return self.is_running and not self.draining and (most is None or self.in_flight < most)

    @property
    def can_swap(self) -> bool:
        return self.model.swap != "restart" and not self.must_stop and not self.retiring

    @property
    def waiting_since(self) -> float:
        """Since when requests have wanted it. Those that sat out its last turn count from then."""
        if not self.asked:
            return self.last_used if self.in_flight else math.inf
        return max(self.pool.oldest, self.last_used)

    def gpu_bytes(self, tier: Tier) -> int:
        """What it takes of each of its GPUs in that tier."""
        if tier == Tier.RUNNING:
            return (self.size or 0) if self.tier == Tier.RUNNING else self.reserved
        left = self.pieces.movable if self.pieces and self.tier == Tier.PARKED else 0
        return self.context + left if tier == Tier.PARKED else 0

    @property
    def gpu_bytes_soon(self) -> int:
        """What it will take of each of its GPUs once its move, if any, is over."""
        if self.move and self.move.target == Tier.PARKED:
            return self.context if self.move.holds is None else self.move.holds
        return self.gpu_bytes(self.heading)

    @property
    def is_divisible(self) -> bool:
        """Whether it can give up a part of what it holds, and leave the rest on the GPU."""
        return bool(self.pieces) and self.can_swap and self.model.park and not self.failed_moves

    @property
    def image_bytes(self) -> int:
        """What it is expected to take of host RAM once it is off the GPU."""
        return self.image_guess if self.image is None else self.image

    def image_bytes_holding(self, holds: int | None) -> int:
        """The same for a park after which it still `holds` that much on each GPU."""
        if holds is None or not self.pieces:
            return self.image_bytes
        leaving = self.gpu_bytes(self.tier) - holds - self.pieces.dead
        return min(self.image_bytes, self.host + max(leaving, 0) * len(self.gpus))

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
        if move.is_chore:
            return self.image_bytes if move.keep_copy else 0
        if move.source == Tier.STOPPED or (move.target == Tier.RUNNING and self.pieces):
            return self.host
        return max(self.host, self.image_bytes_holding(move.holds))

    def order(self, target: Tier, why: str, now: float, **how: Any) -> Move:
        """Mark it as moving, and return the move. `how` has the move's further fields."""
        self.move = Move(self, self.tier, target, self.gpus, why, **how)
        self.moving_since = now
        self.changes += 1
        return self.move
