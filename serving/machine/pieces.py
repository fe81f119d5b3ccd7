"""What a server's shims say of the memory that can leave piece by piece, and of its cache."""

from collections.abc import Sequence

from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.job import Job
from ckptscope.checkpoint.shim import orders
from ckptscope.checkpoint.shim.status import ShimStatus
from ckptscope.serving.machine import gpus
from ckptscope.serving.machine.server import Server
from ckptscope.serving.scheduling.state import Pieces

# Each stage costs about 10 ms, which the newcomer's transfer of the one before should cover.
_STAGES_IN_A_CARD, _MOST_STAGES = 32, 8


def gpu_count(server: Server) -> int:
    return max(1, len(server.record.gpus)) if server.record else 1


def stages(server: Server, away: int, free: int) -> range:
    """Return the amounts to stop at, on the way from `away` to `free` bytes off the GPU.

    A park frees nothing until it has written all that it takes. In stages, a newcomer comes in
    while the rest is digested and written. A cache that is dropped needs neither.
    """
    if server.model.drops:
        return range(0)
    card = max(map(gpus.total, server.site.gpus), default=0) * gpu_count(server)
    stage = max(card // _STAGES_IN_A_CARD, -(-(free - away) // _MOST_STAGES), 1)
    return range(away + stage, free, stage)


def on_gpu(server: Server, shims: Sequence[ShimStatus]) -> Pieces | None:
    """Return None if it can only leave whole. Its GPUs are taken to hold equal shares."""
    parts = [shim.direct for shim in shims]
    is_able = all(orders.park_part(0).name in shim.features for shim in shims)
    if not (server.parks and is_able and any(part.tracked_bytes for part in parts)):
        return None
    movable = sum(part.tracked_bytes - sum(part.away.values()) for part in parts)
    dead = sum(part.dead_bytes for part in parts) if server.model.drops else 0
    count = gpu_count(server)
    return Pieces(max(0, movable) // count, dead // count, server.has_written)


def moved(shims: Sequence[ShimStatus], phase: str) -> dict[str, int]:
    """Return what became of its memory in the last such phase."""
    done = [shim.direct.outcomes[phase] for shim in shims if phase in shim.direct.outcomes]
    done = [each for each in done if not each.why_not]
    amounts = {
        "total": sum(each.total_bytes for each in done),
        "dropped": sum(each.dropped_bytes for each in done),
        "zeros": sum(each.zero_bytes for each in done),
        "unchanged": sum(each.unchanged_bytes for each in done),
        "moved": sum(each.moved_bytes for each in done),
    }
    return amounts if done else {}


def drop_cache(server: Server, members: Job) -> None:
    """Have it give up its cache, if it is to. That it cannot is said once."""
    if not server.model.drops:
        return
    try:
        with server.timing("drop cache"):
            members.drop_cache()
    except Refused as refusal:
        if not server.has_told_of_cache:
            server.site.notice(f"{server.model.name} has `cache: drop`, to no effect. {refusal}")
        server.has_told_of_cache = True
