"""Have the shim keep a process's image in a store, in place of the process's memory.

A folder is named as the process sees it.
"""

import errno
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from ckptscope.checkpoint.driver import control
from ckptscope.checkpoint.errors import Refused
from ckptscope.errors import Error
from ckptscope.text import printable

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DAMAGE = (errno.EBADMSG, errno.ENOENT)


class StoreFailed(Error):
    """A store could not be written or read."""


class StoreFull(StoreFailed):
    """Its disk has no room."""

    code = "no_room"


class StoreStatus(NamedTuple):
    folder: str  # that holds the image, or else is to get the next; empty if there is neither
    image: str  # the name of its manifest, while some of it is there
    on_disk: bool  # the folder is not itself in memory
    staging_bytes: int  # of the staging buffer that are there, and read as zeros meanwhile
    written_bytes: int  # that the last image added to the store
    found_bytes: int  # of the last image that the store had already
    why_not: str | None  # why the last step or order failed
    error_number: int


def parse(fields: Mapping[str, str]) -> StoreStatus | None:
    """Return what the shim says about its store, or None if it is too old to have one."""
    if "store.folder" not in fields:
        return None

    def number(key: str) -> int:
        return int(value) if (value := fields.get(f"store.{key}", "")).isdecimal() else 0

    why_not = fields.get("store.why_not")
    if why_not and number("errno") not in (0, errno.EBADMSG):
        why_not += f" ({os.strerror(number('errno'))})"
    return StoreStatus(
        folder=fields["store.folder"],
        image=fields.get("store.image", ""),
        on_disk=bool(number("on_disk")),
        staging_bytes=number("staging"),
        written_bytes=number("written"),
        found_bytes=number("found"),
        why_not=why_not and printable(why_not),
        error_number=number("errno"),
    )


def status(pid: int, orders: Mapping[str, str] | None = None) -> StoreStatus | None:
    """Give the orders and return the status, or None if the process has no shim for a store."""
    shim = control.ask_shim(pid, orders)
    return parse(shim.fields) if shim else None


def _describe(found: StoreStatus) -> str:
    problem = f"In the store {printable(found.folder)}: {found.why_not}."
    if found.error_number in FULL:
        return f"{problem} Make room there. `ckptscope snapshot rm` frees what nothing needs."
    if found.error_number in _DAMAGE:
        return f"{problem} Put that back, and try again."
    return problem


def _raise_failure(verb: str, pid: int, found: StoreStatus | None) -> None:
    if found and found.why_not:
        kind = StoreFull if found.error_number in FULL else StoreFailed
        raise kind(f"Cannot {verb} the image of {pid}. {_describe(found)}")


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
            f"{refusal}: it needs this version's shim. Nothing was changed. Start the program "
            "with `ckptscope run`, or `ckptscope boost` it while it runs."
        )
    if found.image and not _is_same(pid, found.folder, folder):
        raise Refused(
            f"{refusal}: its image is in {printable(found.folder)}. Nothing was changed. "
            "Name that store, or resume the process first."
        )
    _prepare_for_other_user(pid, folder)
    if (found := status(pid, {"STORE_CHOOSE": folder})) and found.why_not:
        kind = StoreFull if found.error_number in FULL else Refused
        raise kind(
            f"{refusal}: {found.why_not}. Nothing was changed. "
            "Name a folder that the process can write in."
        )


def cancel(pid: int) -> None:
    """Take back `choose`, if the process still answers."""
    with suppress(Error, OSError):
        status(pid, {"STORE_CHOOSE": ""})


def finish(pid: int) -> None:
    """Move to the store whatever of a suspended process's image is still in its memory."""
    shim = control.ask_shim(pid, {"STORE_FINISH": "1"})
    _raise_failure("store", pid, found := parse(shim.fields) if shim else None)
    if not (shim and found and (found.image or shim.guard.empty)):
        raise StoreFailed(
            f"Cannot store the image of {pid}: the shim did not see where the driver put it. "
            "If the shim was loaded after the checkpoint, resume the process and try again."
        )


def recall(pid: int) -> None:
    """Make the staging buffer read as the image again, if it is in a store."""
    _raise_failure("read", pid, status(pid, {"STORE_RECALL": "1"}))


def rehome(pid: int, folder: str, is_prefetched: bool) -> None:
    """Tell a process that CRIU has restored where the store with its image is now.

    `is_prefetched` says that somebody is reading its chunks into the page cache.
    """
    status(pid, {"STORE_MOVED_TO": folder} | ({"STORE_PREFETCHED": "1"} if is_prefetched else {}))


def failure_code(pid: int) -> str | None:
    """Return the error code for what `why_failed` tells, if it has one of its own."""
    with suppress(Error, OSError):
        if (found := status(pid)) and found.error_number in (*FULL, *_DAMAGE):
            return StoreFull.code if found.error_number in FULL else "damaged"
    return None


def why_failed(pid: int) -> str | None:
    """Return the store's part in the failure of the process's last step, if it had one."""
    with suppress(Error, OSError):
        if (found := status(pid)) and found.why_not:
            return _describe(found)
    return None
