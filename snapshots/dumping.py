"""Have CRIU dump a tree into a draft, and cut the dump's ties to this place."""

import socket
import tempfile
from pathlib import Path
from typing import Any

from ckptscope.checkpoint.errors import Busy, Refused
from ckptscope.checkpoint.host import procfs
from ckptscope.snapshots import tree
from ckptscope.snapshots.criu import connections, images, program
from ckptscope.snapshots.criu.fields import FILES
from ckptscope.snapshots.criu.wire import Image
from ckptscope.snapshots.errors import CriuFailed

_TCP_REPAIR = 19
_TRIES = 4
_DATA_ARRIVED = ("libsoccr_save", "recv failed")  # while CRIU read a connection's queues


def _obstacles(root: int) -> list[str]:
    """Return what `doctor` knows to stop CRIU, other than what we see to ourselves."""
    from ckptscope.checkpoint.doctor.criu.tree import examine_from

    found = (
        each for each in examine_from(root) if each.check == "criu" and each.level == "warning"
    )
    left = (each for each in found if not each.criu_flags and "--" not in (each.remedy or ""))
    return [f"{each.detail} {each.remedy}" for each in left]


def _can_keep_connections() -> bool:
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)
    except OSError:
        return False
    return True


def _dump_once(criu: str, root: int, draft: Path, keep_tcp: bool, **options: Any) -> dict[str, str]:
    family = [root, *procfs.descendants(root)]
    sockets, sources = tree.outside_sockets(root), tree.shared_memory(family)
    shared = {path: f"shared-{number}" for number, path in enumerate(sources)}
    copies = {sources[path]: draft / part for path, part in shared.items()}
    with tempfile.TemporaryDirectory(prefix="ckptscope-") as work:
        try:
            program.dump(criu, root, draft, Path(work), sockets, copies, keep_tcp, **options)
        except CriuFailed as error:
            if any(words in str(error) for words in _DATA_ARRIVED):
                raise connections.Unsettled from None
            error.args = ("\n".join([str(error), *_obstacles(root)]),)
            raise
    if not keep_tcp and connections.inside(Image(draft / FILES)) and _can_keep_connections():
        raise connections.Unsettled  # it has connected to itself since we looked
    connections.settle(draft, keep_tcp)
    images.lead_own_session(draft)
    images.replace_streams(draft, sockets, tree.has_own_terminal(family))
    images.provide_files(draft, shared)
    return shared


def dump(criu: str, root: int, draft: Path, is_final: bool, **options: Any) -> dict[str, str]:
    """Return the parts that hold shared memory, by the path that it had.

    `is_final` says that the program will be stopped, so that nothing of it may be left out.
    """
    keep_tcp = tree.talks_to_itself([root, *procfs.descendants(root)])
    if keep_tcp and is_final and not _can_keep_connections():
        raise Refused(
            f"The processes of {root} talk to each other over TCP, and CRIU needs CAP_NET_ADMIN "
            "to save that. Nothing was stopped. Give this container that capability.",
            code="no_permission",
        )
    before = {*draft.iterdir()}
    for _ in range(_TRIES):
        try:
            return _dump_once(criu, root, draft, keep_tcp and _can_keep_connections(), **options)
        except connections.Unsettled:
            keep_tcp = True
            for path in {*draft.iterdir()} - before:
                path.unlink()
    raise Busy(f"Data kept arriving on the connections of {root}. Save it when it is idle.")
