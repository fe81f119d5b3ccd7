"""A store's folder: what lies where, its lock, and changes that survive a crash.

Writers and starters share the lock, and only the collector holds it alone. So a chunk is safe
from the moment that a writer finds it until a manifest names it.
"""

import ctypes
import errno
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ckptscope.checkpoint.errors import Busy, Exists, Missing, Refused
from ckptscope.checkpoint.host import locks
from ckptscope.errors import Error, UsageError
from ckptscope.store import formats
from ckptscope.text import folder_name, printable

NAME = re.compile(r"\w[\w.@:+-]{0,127}", re.ASCII)
_DRAFT = ".draft-"
_PATIENCE_S = 60.0
_REREADS = 5
_Result = TypeVar("_Result")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, and return whether this system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0


def names_in(path: Path) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except FileNotFoundError:
        return []


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a snapshot. Use up to 128 letters, digits and _.@:+-, "
            "and start with a letter or a digit."
        )


def check_ours(path: Path) -> None:
    """A snapshot says what runs and as whom, so nobody else may have had a hand in it."""
    found = path.stat()
    if found.st_uid not in (0, os.geteuid()) or found.st_mode & 0o022:
        raise Refused(
            f"Other users can change {printable(str(path))}, and so could run anything with "
            "your rights. If you trust what is in it, make it yours and private."
        )


def write_whole(
    path: str | Path, content: memoryview, drafts: Path, replace: bool, owner: int = -1
) -> None:
    """Make a private file, which gets its name only once it is on disk."""
    draft = f"{drafts}/{os.urandom(8).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            if owner not in (-1, os.geteuid()):
                os.fchown(file.fileno(), owner, -1)
            file.write(content)
            file.flush()
            os.fdatasync(file.fileno())
        (os.replace if replace else os.link)(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(folder_name(path)))
        self.key = self.path / "key"
        self.chunks, self.images = self.path / "chunks", self.path / "images"
        self.drafts, self.snapshots = self.path / "drafts", self.path / "snapshots"

    def __str__(self) -> str:
        return printable(str(self.path))

    def check_exists(self) -> None:
        """An empty folder counts as an empty store."""
        names = {*names_in(self.path)} - {"lock", "lost+found"} if self.path.is_dir() else None
        if names is None or (names and not names & {"key", "chunks", "snapshots"}):
            raise Missing(f"There is no store at {self}. Check the path.")

    def create(self) -> None:
        """Make what is missing. All but the snapshots belongs to the folder's owner."""
        self.path.mkdir(0o700, exist_ok=True)
        self.check_exists()
        self.snapshots.mkdir(0o700, exist_ok=True)
        for path in (self.chunks, self.drafts):
            with suppress(FileExistsError):
                path.mkdir(0o700)
                if (owner := self.path.stat().st_uid) != os.geteuid():
                    os.chown(path, owner, -1)

    def write(self, path: str | Path, content: memoryview, replace: bool) -> None:
        write_whole(path, content, self.drafts, replace, self.path.stat().st_uid)

    def chunk_path(self, chunk: formats.Chunk) -> str:
        return f"{self.chunks}/{chunk.name}"  # a `Path` for each of thousands would slow a start

    def check_chunk(self, chunk: formats.Chunk) -> memoryview:
        """Return the content of the chunk's file, or raise `Damaged` unless it holds that chunk."""
        path = Path(self.chunk_path(chunk))
        formats.check_chunk(content := formats.read_small(path), chunk, path)
        return content

    def snapshot_names(self) -> list[str]:
        return [*filter(NAME.fullmatch, names_in(self.snapshots))]

    def image_names(self) -> list[str]:
        return [*filter(NAME.fullmatch, names_in(self.images))]

    def place_of(self, name: str) -> Path:
        """Return where a snapshot of that name is, or would be."""
        check_name(name)
        return self.snapshots / name

    def not_found(self, name: str) -> Error:
        there = ", ".join(self.snapshot_names()) or "none"
        return Missing(f"The store {self} has no snapshot {name}. It has: {there}.")

    @contextmanager
    def reading(self, name: str) -> Iterator[Callable[[], None]]:
        """Give a function that raises `Busy` if the snapshot has been replaced or removed since.

        If the block fails after that has happened, it is the cause, whatever the error says.
        """
        place = self.place_of(name)
        try:
            opened = os.open(place, os.O_PATH)  # so that no other folder gets its inode
        except FileNotFoundError:
            raise self.not_found(name) from None

        def check() -> None:
            with suppress(FileNotFoundError):
                if os.path.samestat(place.stat(), os.fstat(opened)):
                    return
            raise Busy(f"{name} was replaced or removed meanwhile. Try again.") from None

        try:
            yield check
        except (Error, OSError):
            check()
            raise
        finally:
            os.close(opened)

    def read_whole(self, name: str, read: Callable[[], _Result]) -> _Result:
        """Call `read` until it has seen one snapshot of that name from its start to its end."""
        for _ in range(_REREADS):
            with suppress(Busy), self.reading(name) as check:
                result = read()
                check()
                return result
        raise Busy(f"{name} keeps being replaced. Try again later.")

    def _open_lock(self) -> int:
        path, flags = self.path / "lock", os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError):  # whoever owns the store must be able to take it
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            with suppress(OSError):
                os.fchown(fd, self.path.stat().st_uid, -1)
            return fd
        try:
            return os.open(path, os.O_RDWR | flags)
        except OSError as error:
            if error.errno != errno.EROFS:
                raise
        return os.open(path, os.O_RDONLY | flags)

    @contextmanager
    def locked(self, alone: bool = False, patience_s: float = _PATIENCE_S) -> Iterator[None]:
        fd, deadline = self._open_lock(), time.monotonic() + patience_s
        with ExitStack() as stack:
            stack.callback(os.close, fd)
            if not locks.wait_for_lock(fd, lambda: time.monotonic() >= deadline, shared=not alone):
                raise Busy(f"The store {self} is in use. Try again later.")
            stack.callback(locks.unlock, fd)
            yield

    def _new_draft_name(self) -> Path:
        return self.snapshots / f"{_DRAFT}{os.urandom(8).hex()}"

    def draft_names(self) -> list[str]:
        return [name for name in names_in(self.snapshots) if name.startswith(_DRAFT)]

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Give a new private folder, which is gone after the block unless it was published."""
        self.snapshots.mkdir(0o700, exist_ok=True)
        check_ours(self.snapshots)
        path = self._new_draft_name()
        path.mkdir(0o700)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def lasting_draft(self, label: str) -> Path:
        """Return a private folder that stays until it is published or collected."""
        check_ours(self.snapshots)
        (path := self.snapshots / f"{_DRAFT}{label}").mkdir(0o700, exist_ok=True)
        return path

    def taken(self, name: str) -> Refused:
        return Exists(
            f"The store {self} has a snapshot {name} already. Choose another name, or replace it.",
            options=["replace"],
        )

    def publish(self, draft: Path, name: str, replace: bool) -> None:
        """Make the draft the snapshot of that name, in one step and only once it is on disk."""
        for path in draft.iterdir():
            path.chmod(0o600)
            sync(path)
        for path in (draft, self.path, self.path.parent):
            sync(path)
        place = self.place_of(name)
        try:
            draft.rename(place)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            if not replace:
                raise self.taken(name) from None
            if not _exchange(draft, place):
                raise Error(
                    f"The file system of {self} cannot replace a snapshot in one step. "
                    f"Choose another name, or remove {name} first."
                ) from None
        sync(self.snapshots)

    def mark_used(self, name: str) -> None:
        """The time of a snapshot's folder is that of its last use."""
        with suppress(OSError):  # the store may be read-only
            os.utime(self.place_of(name))

    def last_used(self, name: str) -> int:
        return self.place_of(name).stat().st_mtime_ns

    def withdraw(self, name: str) -> None:
        """Turn a snapshot into a draft, which the next collection removes."""
        self.place_of(name).rename(self._new_draft_name())
        sync(self.snapshots)
