"""Keep the store within its limit, and free of what our servers have left there."""

import re
from collections.abc import Collection
from contextlib import suppress

from ckptscope.errors import Error
from ckptscope.serving.config import Model
from ckptscope.serving.machine.server import Server
from ckptscope.serving.machine.site import Site
from ckptscope.snapshots.store import Store
from ckptscope.store import limit, pins
from ckptscope.store.folder import Folder
from ckptscope.text import size

# The model's file name and fingerprint, the kind of machine unless 0.2.0 saved it, and the port.
SNAPSHOT_NAME = re.compile(r"(?P<model>.*-[0-9a-f]{8})-[0-9a-f]{16}(-[0-9a-f]{8})?-(?P<port>\d+)")


def prefix(model: Model) -> str:
    """Return how the names of the snapshots start that have the model's present settings."""
    return f"{model.file_name}-{model.fingerprint}-"


def expect_pins(server: Server, pids: Collection[int]) -> None:
    """Note beforehand whose pins are the server's, in case it is killed before it can say."""
    assert server.record
    owners = [owner for pid in pids if (owner := pins.owner(pid))]
    server.note(server.record._replace(pins=owners, store=server.site.config.store))


def collect(folder: str, ended: Collection[str] = ()) -> None:
    """Free what nothing needs, having removed the pins of a server that has ended.

    `ended` has their names, or their owners. Pins that a dump needs stay, and so do those of other
    processes that have exited, since CRIU may have dumped them.
    """
    with suppress(Error, OSError):
        store = Store(folder)
        gone = {*ended, *pins.owned_by(Folder(folder), ended)}
        store.remove(
            *(p.name for p in store.pins() if p.name in gone and p.state != "dumped"), wait=0
        )


def trim(site: Site) -> None:
    """Evict what is over `store_limit`, and collect.

    Only a gateway's snapshots go, since those can be made again, and none whose model has a server.
    """
    folder, most = site.config.store, site.config.store_limit
    if folder and most:
        in_use = tuple(prefix(server.model) for server in list(site.servers))

        def can_go(name: str) -> bool:
            return bool(SNAPSHOT_NAME.fullmatch(name)) and not name.startswith(in_use)

        with suppress(Error, OSError):
            evicted, used = limit.evict(Folder(folder), most, can_go)
            if evicted:
                site.notice(
                    f"To keep within `store_limit`, these are evicted: {', '.join(evicted)}"
                )
            if used > most:
                site.notice(
                    f"The store holds {size(used)}, which is over `store_limit`, and all of it is "
                    "needed. See `ckptscope snapshot list`."
                )
    if folder:
        collect(folder)
