"""Have CRIU dump a tree into a draft, and cut the dump's ties to this place."""

import os
import socket
from pathlib import Path
from typing import Any, NamedTuple

from ckptscope.checkpoint.errors import Busy, NotAllowed
from ckptscope.checkpoint.host import procfs
from ckptscope.snapshots import mounts, own_files, routes, scratch, tree
from ckptscope.snapshots.criu import connections, images, program
from ckptscope.snapshots.criu.fields import FILES
from ckptscope.snapshots.criu.wire import CriuImage
from ckptscope.snapshots.errors import CriuFailed
from ckptscope.snapshots.own_files import Survey

_TCP_REPAIR = 19
_TRIES = 4
_CLOSED = (
    "Its processes talk to each other over TCP, and replicas will find those connections closed. "
    "To keep them, CRIU needs CAP_NET_ADMIN."
)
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


class Dump(NamedTuple):
    held: Survey
    follows_routes: bool
    notes: list[str]


def _dump_once(criu: str, root: int, draft: Path, keep_tcp: bool, **options: Any) -> Dump:
    family = [root, *procfs.descendants(root)]
    sockets, held = tree.outside_sockets(root), own_files.survey(family)
    copies = {source: draft / part for part, source in held.sources.items()}
    if (is_replica := mounts.is_replica(root)) and os.path.exists(
        f"/proc/{root}/root{routes.PATH}"
    ):
        copies[routes.PATH] = draft / routes.PART
    with scratch.folder() as work:
        try:
            program.dump(criu, root, draft, work, sockets, copies, keep_tcp, is_replica, **options)
        except CriuFailed as error:
            if any(words in str(error) for words in _DATA_ARRIVED):
                raise connections.Unsettled from None
            error.args = ("\n".join([str(error), *_obstacles(root)]),)
            raise
    loses_connections = not keep_tcp and bool(connections.inside(CriuImage(draft / FILES)))
    if loses_connections and _can_keep_connections():
        raise connections.Unsettled  # it has connected to itself since we looked
    connections.settle(draft, keep_tcp)
    images.lead_own_session(draft)
    images.replace_streams(draft, sockets, tree.has_own_terminal(family))
    images.provide_files(draft, held.shared)
    images.rename_files(draft, held.renamed)
    return Dump(held, routes.are_followed_by(family), [_CLOSED] * loses_connections)


def dump(criu: str, root: int, draft: Path, is_final: bool, **options: Any) -> Dump:
    """Dump the tree into the draft, and leave it running.

    `is_final` says that the program will be stopped, so that nothing of it may be left out.
    """
    keep_tcp = tree.talks_to_itself([root, *procfs.descendants(root)])
    if keep_tcp and is_final and not _can_keep_connections():
        raise NotAllowed(
            f"The processes of {root} talk to each other over TCP, and CRIU needs CAP_NET_ADMIN "
            "to save that. Nothing was stopped. Give this container that capability.",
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
