"""Push a snapshot from a store to a remote, and pull one from there."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress

from ckptscope.checkpoint.errors import Cancelled, Damaged
from ckptscope.checkpoint.shim.status import DISK_FULL
from ckptscope.errors import Error
from ckptscope.store import collecting, repository
from ckptscope.store.errors import DiskFull
from ckptscope.store.folder import Folder
from ckptscope.store.local import Local, LocalSink
from ckptscope.store.progress import Progress
from ckptscope.store.remote.bucket import RemoteFailed
from ckptscope.store.remote.repository import Remote
from ckptscope.store.repository import Copy, Transfer
from ckptscope.text import printable


@contextmanager
def _explained(failure: str, to_mend: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = DiskFull if error.errno in DISK_FULL else Error
        remedy = "Make room there" if kind is DiskFull else "Fix that"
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


def _pulling(folder: Folder, name: str) -> AbstractContextManager[None]:
    to_mend = "To mend it, run `ckptscope snapshot push --verify --replace` where it was saved."
    return _explained(f"Cannot pull {name} into {folder}", to_mend)


@contextmanager
def _never_left_full(folder: Folder) -> Iterator[None]:
    try:
        yield
    except DiskFull:
        with suppress(Error, OSError):
            collecting.collect(folder, patience_s=0)
        raise


def pull(folder: Folder, name: str, url: str, replace: bool, progress: Progress) -> Transfer:
    with _never_left_full(folder), _pulling(folder, name):
        return repository.copy(name, Remote(url), Local(folder), replace, "Pulling", progress)


class Arrival:
    """A pull that has brought the snapshot's own files to `place`, and goes on with its chunks.

    The file `marker`, whose path starts from the store, is there while more chunks may come.
    """

    def __init__(self, folder: Folder, name: str, copy: Copy, progress: Progress) -> None:
        self._folder, self._name, self._copy, self._progress = folder, name, copy, progress
        copy.send(copy.pieces, "Pulling the processes", progress)
        assert isinstance(copy.sink, LocalSink)
        self.place = copy.sink.lay_out()
        self._marker = folder.drafts / os.urandom(8).hex()
        self._marker.touch()
        self.marker = str(self._marker.relative_to(folder.path))
        self._is_wanted = True
        self.failure: Exception | None = None
        self._thread = threading.Thread(target=self._fetch_chunks, name="pull", daemon=True)
        self._thread.start()

    def _fetch_chunks(self) -> None:
        def report(step: str, done: int, total: int) -> None:
            if not self._is_wanted:
                raise Cancelled
            self._progress(step, done, total)

        try:
            with _pulling(self._folder, self._name):
                self._copy.send(self._copy.chunks, "Pulling GPU memory", report)
        except Exception as error:
            self.failure = error if self._is_wanted else None
        finally:
            self._marker.unlink(missing_ok=True)

    def wait(self) -> None:
        """Return once all the chunks are there."""
        self._thread.join()
        if self.failure:
            raise self.failure

    def publish(self) -> None:
        self.wait()
        with _pulling(self._folder, self._name):
            self._copy.publish(replace=False)

    def close(self) -> None:
        self._is_wanted = False
        self._thread.join()


@contextmanager
def arriving(folder: Folder, name: str, url: str, progress: Progress) -> Iterator[Arrival]:
    """Begin a pull, which the block is to `publish`. If the pull fails, that is the error."""
    with _never_left_full(folder), ExitStack() as stack:
        with _pulling(folder, name):
            copy = stack.enter_context(repository.copying(name, Remote(url), Local(folder), False))
            arrival = stack.enter_context(closing(Arrival(folder, name, copy, progress)))
        try:
            yield arrival
        except Error as error:
            raise arrival.failure or error from None
