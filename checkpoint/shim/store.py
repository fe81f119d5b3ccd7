"""Have the shim keep a process's image in a store, in place of the process's memory.

A folder is named as the process sees it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptscope.checkpoint.errors import NoRoom, Refused
from ckptscope.checkpoint.shim import channel, orders
from ckptscope.checkpoint.shim.codes import Code
from ckptscope.checkpoint.shim.orders import Order
from ckptscope.checkpoint.shim.status import ShimStatus, StoreStatus
from ckptscope.errors import Error
from ckptscope.text import printable

_REMEDIES = {
    Code.NO_ROOM: " Make room there. `ckptscope snapshot rm` frees what nothing needs.",
    Code.DAMAGED: " Put that back, and try again.",
}


def status(pid: int) -> StoreStatus | None:
    """Return what the shim says about its store, or None if the process has no shim."""
    shim = channel.ask(pid)
    return shim.store if shim else None


def describe_failure(found: StoreStatus) -> str:
    problem = f"In the store {printable(found.folder)}: {found.why_not}."
    return problem + _REMEDIES.get(found.code, "")


def _order(verb: str, pid: int, *given: Order) -> ShimStatus | None:
    try:
        return channel.ask(pid, *given)
    except channel.OrderFailed as failure:
        why = describe_failure(failure.status.store)
        raise failure.kind.error(f"Cannot {verb} the image of {pid}. {why}") from None


def _prepare_for_other_user(pid: int, folder: str) -> None:
    """As root, make a new store for a process that may not be allowed to make it."""
    with suppress(OSError):
        owner = os.stat(f"/proc/{pid}")
        if not os.geteuid() and owner.st_uid and os.path.samefile(f"/proc/{pid}/root", "/"):
            os.mkdir(folder, 0o700)
            os.chown(folder, owner.st_uid, owner.st_gid, follow_symlinks=False)


def _is_same(pid: int, first: str, second: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(f"/proc/{pid}/root{first}", f"/proc/{pid}/root{second}")
    return first == second


def choose(pid: int, folder: str | os.PathLike[str]) -> None:
    """Make `folder` the process's store until it runs again. Nothing is moved yet."""
    folder = os.path.abspath(folder)
    refusal = f"Cannot use the store {printable(folder)} for {pid}"
    if not (found := status(pid)):
        raise Refused(
            f"{refusal}: it needs the shim. Nothing was changed. Start the program "
            "with `ckptscope run`, or `ckptscope boost` it while it runs."
        )
    if found.image and not _is_same(pid, found.folder, folder):
        raise Refused(
            f"{refusal}: its image is in {printable(found.folder)}. Nothing was changed. "
            "Name that store, or resume the process first."
        )
    _prepare_for_other_user(pid, folder)
    try:
        channel.ask(pid, orders.store_choose(folder))
    except channel.OrderFailed as failure:
        kind = NoRoom if failure.kind == Code.NO_ROOM else Refused
        raise kind(
            f"{refusal}: {failure.status.store.why_not}. Nothing was changed. "
            "Name a folder that the process can write in."
        ) from None


def cancel(pid: int) -> None:
    """Take back `choose`, if the process still answers."""
    with suppress(Error, OSError):
        channel.ask(pid, orders.store_choose(""))


def finish(pid: int) -> None:
    """Move to the store whatever of a suspended process's image is still in its memory."""
    shim = _order("store", pid, orders.STORE_FINISH)
    if not (shim and (shim.store.image or shim.guard.empty)):
        raise Error(
            f"Cannot store the image of {pid}: the shim did not see where the driver put it. "
            "If the shim was loaded after the checkpoint, resume the process and try again."
        )


def recall(pid: int) -> None:
    """Make the staging buffer read as the image again, if it is in a store."""
    _order("read", pid, orders.STORE_RECALL)


def rehome(pid: int, folder: str, is_prefetched: bool) -> None:
    """Tell a process that CRIU has restored where the store with its image is now.

    `is_prefetched` says that somebody is reading its chunks into the page cache.
    """
    _order("find", pid, orders.store_moved_to(folder), *[orders.STORE_PREFETCHED] * is_prefetched)


def await_chunks(pid: int, marker: str) -> bool:
    """Return whether its next restore will wait for chunks while the store has that file."""
    try:
        return channel.ask(pid, orders.store_arriving(marker)) is not None
    except channel.OrderFailed:  # an older shim
        return False


@contextmanager
def unwatched(pid: int) -> Iterator[None]:
    """A dump during the block leaves no pin behind. It is for a snapshot, which has its own."""

    def watch(watching: bool) -> None:
        with suppress(Error, OSError):  # at worst a pin stays; and an older shim never watches
            channel.ask(pid, orders.store_watch(watching))

    watch(False)
    try:
        yield
    finally:
        watch(True)
