"""Evict the least recently used snapshots from a store that holds too much."""

from collections import Counter
from collections.abc import Callable

from ckptscope.store import pins, record
from ckptscope.store.folder import Folder
from ckptscope.store.formats import Chunk


def evict(folder: Folder, most: int, can_go: Callable[[str], bool]) -> tuple[list[str], int]:
    """Withdraw snapshots until the rest fit. Return their names, and the bytes that are left.

    Their space is freed by the next collection. A chunk counts once, while anything needs it.
    """
    users: Counter[Chunk] = Counter()
    held: dict[str, tuple[int, list[Chunk]]] = {}
    for name in folder.image_names():
        users.update(pins.chunks_of(folder, name))
    for name in folder.snapshot_names():
        found = record.read(place := folder.place_of(name))
        held[name] = sum(part.size for part in found.parts), record.chunks_of(place, found)
        users.update(held[name][1])
    used = sum(chunk.file_bytes for chunk in users) + sum(own for own, _ in held.values())
    evicted = []
    for name in sorted(filter(can_go, held), key=folder.last_used):
        if used <= most:
            break
        folder.withdraw(name)
        evicted.append(name)
        own, chunks = held[name]
        users.subtract(chunks)
        used -= own + sum(chunk.file_bytes for chunk in chunks if not users[chunk])
    return evicted, used
