"""The table by which the shim leads a replica to its own listeners: `shims/replica/routes.c`."""

import os
import socket
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim.channel import LIBRARY

PATH = "/dev/shm/ckptscope-routes"
PART = "routes"  # in a snapshot of a replica: the table that it had
_HEAD = b"CKPTROUT" + (1).to_bytes(4, "little")
_ROUTE = struct.Struct("<HHH16s108s108s")


class Redirection(NamedTuple):
    family: int
    address: bytes
    old: bytes
    new: bytes


def for_port(address: str, old: int, new: int) -> Redirection:
    found = ip_address(address)
    packed = (found if found.version == 6 else IPv6Address(f"::ffff:{found}")).packed
    ports = old.to_bytes(2, "big"), new.to_bytes(2, "big")
    return Redirection(socket.AF_INET, bytes(16) if found.is_unspecified else packed, *ports)


def for_name(old: bytes, new: bytes) -> Redirection:
    return Redirection(socket.AF_UNIX, bytes(16), old, new)


def encode(earlier: bytes, moves: Sequence[Redirection]) -> bytes:
    """Return a table of the moves, after what an `earlier` table has become through them."""
    moved = {(each.family, each.old): each.new for each in moves}
    kept = [
        Redirection(family, address, old[:had], moved.get((family, new[:has]), new[:has]))
        for family, had, has, address, old, new in _ROUTE.iter_unpack(earlier[len(_HEAD) :])
    ]
    return _HEAD + b"".join(
        _ROUTE.pack(each.family, len(each.old), len(each.new), each.address, each.old, each.new)
        for each in (*kept, *moves)
    )


def _has_routing_shim(pid: int) -> bool:
    for each in procfs.mappings(pid):
        if os.path.basename(each.path).startswith(LIBRARY):
            with suppress(OSError):
                mapped = Path(f"/proc/{pid}/map_files/{each.start:x}-{each.end:x}")
                return PATH.encode() in mapped.read_bytes()
    return False


def are_followed_by(pids: Sequence[int]) -> bool:
    """Return whether all of the processes that have sockets would heed a table.

    A shim that was loaded late sees no `connect`. One variable is enough to show that it was not,
    since workers that set their title overwrite their environment.
    """

    def has_socket(links: Iterable[str]) -> bool:
        return any(link.startswith("socket:") for link in links)

    is_preloaded = any(LIBRARY in (procfs.variable(pid, "LD_PRELOAD") or "") for pid in pids)
    talkers = (pid for pid in pids if has_socket(procfs.descriptors(pid).values()))
    return is_preloaded and all(map(_has_routing_shim, talkers))
