"""Everything that a shim can be told to do. `channel.ask` delivers it.

Each is a row in the table of one of the shim's participants; see `shims/control/order.h`.
"""

from __future__ import annotations

from collections.abc import Mapping

from ckptscope.checkpoint.host.cheap_typing import NamedTuple


class Order(NamedTuple):
    name: str
    argument: str = "1"


# Move a locked process's memory off the GPU, and leave its context there.
PARK = Order("PARK")
# Bring the direct path's copy in host memory up to date, while the program runs.
COPY_AHEAD = Order("COPY_AHEAD")
# Ask the program to empty its cache and mark that memory as dead.
DROP_CACHE = Order("DROP_CACHE")
# Give back a prepared or kept buffer, and the direct path's idle copy.
RELEASE = Order("PREPARE", "0")
# Have the guard let the next restore pass, if it comes within 10 s.
FORCE_RESTORE = Order("FORCE_RESTORE")
# Put what the process holds on each GPU into this reply.
SURVEY_GPUS = Order("SURVEY_GPUS")
# Look for processes that may have imported its memory unknown to it. One is an obstacle.
FIND_OUTSIDERS = Order("FIND_OUTSIDERS")
# Move to the store whatever of a suspended process's image is still in its memory.
STORE_FINISH = Order("STORE_FINISH")
# Make the staging buffer read as the image again.
STORE_RECALL = Order("STORE_RECALL")
# Somebody else is reading the image's chunks into the page cache.
STORE_PREFETCHED = Order("STORE_PREFETCHED")


def settings(variables: Mapping[str, str]) -> list[Order]:
    """Change settings, which go by the names of their `CKPTSCOPE_` variables."""
    return [Order(name, value) for name, value in variables.items()]


def park_part(length: int) -> Order:
    """Park, but only until that many bytes are away: those that are cheapest to bring back."""
    return Order("PARK_PART", str(length))


def copy_part_ahead(length: int) -> Order:
    """Copy ahead only what `park_part` would take now."""
    return Order("COPY_PART_AHEAD", str(length))


def await_room(seconds: float) -> Order:
    """Have a refill within that time wait for GPU memory, and take it as it comes free."""
    return Order("AWAIT_ROOM", str(int(seconds * 1000)))


def prepare(length: int) -> Order:
    """Fault in a staging buffer of that many bytes, in the background."""
    return Order("PREPARE", str(length))


def reserve_spill(image_bytes: int) -> Order:
    """Have a locked process set disk space aside, until its checkpoint or its unlock."""
    return Order("RESERVE_SPILL", str(image_bytes))


def patch(gpu_address: int, data: bytes) -> Order:
    """Put these bytes into memory that is away, when it comes back."""
    return Order("PATCH", f"{gpu_address}:{data.hex()}")


def store_choose(folder: str) -> Order:
    """Make that folder the process's store until it runs again. An empty name takes it back."""
    return Order("STORE_CHOOSE", folder)


def store_watch(watching: bool) -> Order:
    """Say whether a dump by CRIU is to make the image's pin stay, as it does by default."""
    return Order("STORE_WATCH", str(int(watching)))


def store_arriving(marker: str) -> Order:
    """Have the next restore wait for each missing chunk, while the store has that file."""
    return Order("STORE_ARRIVING", marker)


def store_moved_to(folder: str) -> Order:
    """Say where the store with the process's image is now."""
    return Order("STORE_MOVED_TO", folder)
