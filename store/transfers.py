"""Push a snapshot from a store to a remote, and pull one from there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptscope.checkpoint.errors import Damaged, NoRoom
from ckptscope.checkpoint.shim.status import DISK_FULL
from ckptscope.errors import Error
from ckptscope.store import collecting, repository
from ckptscope.store.folder import Folder
from ckptscope.store.local import Local
from ckptscope.store.progress import Progress
from ckptscope.store.remote.bucket import RemoteFailed
from ckptscope.store.remote.repository import Remote
from ckptscope.store.repository import Transfer
from ckptscope.text import printable


@contextmanager
def _explained(failure: str, to_mend: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = NoRoom if error.errno in DISK_FULL else Error
        remedy = "Make room there" if kind is NoRoom else "Fix that"
        raise kind(f"{failure}: {printable(str(error))}. {remedy}, and try again.") from None
    except (Damaged, RemoteFailed) as error:
        remedy = to_mend if isinstance(error, Damaged) else "Another try goes on from here."
        error.args = (f"{failure}. {error} {remedy}",)
        raise


def push(
    folder: Folder, name: str, url: str, replace: bool, verify: bool, progress: Progress
) -> Transfer:
    to_mend = "If that is in the store, save the snapshot anew. Otherwise replace it."
    with _explained(f"Cannot push {name} to {printable(url)}", to_mend):
        remote = Remote(url, reads_back=verify)
        return repository.copy(name, Local(folder), remote, replace, "Pushing", progress)


def pull(folder: Folder, name: str, url: str, replace: bool, progress: Progress) -> Transfer:
    to_mend = "To mend it, run `ckptscope snapshot push --verify --replace` where it was saved."
    try:
        with _explained(f"Cannot pull {name} into {folder}", to_mend):
            return repository.copy(name, Remote(url), Local(folder), replace, "Pulling", progress)
    except NoRoom:
        with suppress(Error, OSError):  # what has come so far must not keep the disk full
            collecting.collect(folder, patience_s=0)
        raise
