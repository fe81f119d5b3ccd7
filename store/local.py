"""A store's folder as a `Repository`."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckptscope.checkpoint.errors import Damaged
from ckptscope.checkpoint.host import locks
from ckptscope.store import checksums, formats, record, repository
from ckptscope.store.folder import Folder, check_ours, sync
from ckptscope.store.formats import Chunk
from ckptscope.store.progress import ignore
from ckptscope.store.repository import Blob, Index


def _read(folder: Folder, place: Path, blob: Blob) -> memoryview:
    if isinstance(blob, Chunk):
        return folder.check_chunk(blob)
    with formats.open_stored(path := place / blob.part) as file:
        content = os.pread(file.fileno(), blob.file_bytes, blob.offset)
    return repository.check(memoryview(content), blob, path)


class _Source:
    def __init__(self, folder: Folder, name: str, index: Index) -> None:
        self._folder, self._place, self.index = folder, folder.place_of(name), index

    def read(self, blob: Blob) -> memoryview:
        return _read(self._folder, self._place, blob)


class LocalSink:
    """Chunks go straight to their places, and pieces to a draft that outlasts a failure."""

    def __init__(self, local: "Local", name: str, index: Index, draft: Path) -> None:
        self._folder, self._name, self._index, self._draft = local.folder, name, index, draft
        place = self._folder.place_of(name)
        self._parts = record.decode(memoryview(index.record), name).parts
        self._is_same = repository.holds(local, name, index)
        self._has_parts = self._is_same and not any(
            checksums.changes(place, self._parts, "", ignore)
        )

    def has(self, blob: Blob) -> bool:
        if self._has_parts and not isinstance(blob, Chunk):
            return True
        with suppress(Damaged):
            return bool(_read(self._folder, self._draft, blob))
        return False

    def write(self, blob: Blob, content: memoryview) -> None:
        if isinstance(blob, Chunk):
            return self._folder.write(self._folder.chunk_path(blob), content, replace=True)
        with open(os.open(self._draft / blob.part, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(blob.offset)
            file.write(content)
            file.flush()
            os.fdatasync(file.fileno())  # now, while other pieces are on the network

    def lay_out(self) -> Path:
        """Return a folder that has all of the snapshot's own files, once its pieces are written."""
        if self._has_parts:
            return self._folder.place_of(self._name)
        for part in (part for part in self._parts if not part.size):
            (self._draft / part.path).touch()
        (self._draft / record.FILE_NAME).write_bytes(self._index.record)
        return self._draft

    def publish(self, replace: bool) -> None:
        if self._index.key:  # under the same key, the same weights need no new chunks here
            with suppress(FileExistsError):
                self._folder.write(self._folder.key, memoryview(self._index.key), replace=False)
        sync(self._folder.chunks)
        if not self._has_parts:
            self._folder.publish(self.lay_out(), self._name, replace or self._is_same)
        shutil.rmtree(self._draft, ignore_errors=True)


class Local:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def __str__(self) -> str:
        return f"The store {self.folder}"

    def names(self) -> list[str]:
        return self.folder.snapshot_names()

    def index(self, name: str) -> Index | None:
        if not (place := self.folder.place_of(name)).exists():
            return None
        record.decode(content := formats.read_small(place / record.FILE_NAME), place)
        if not self.folder.key.exists():
            return Index(bytes(content), b"")
        formats.check_key(self.folder.key)
        return Index(bytes(content), self.folder.key.read_bytes())

    @contextmanager
    def source(self, name: str) -> Iterator[_Source]:
        self.folder.check_exists()
        with self.folder.locked(), self.folder.reading(name):
            for path in (self.folder.snapshots, self.folder.place_of(name)):
                check_ours(path)
            if not (index := self.index(name)):
                raise self.folder.not_found(name)
            yield _Source(self.folder, name, index)

    @contextmanager
    def sink(self, name: str, index: Index) -> Iterator[LocalSink]:
        """Two pulls of one snapshot take turns, so the second finds it there."""
        self.folder.create()
        label = hashlib.sha256(f"{name} {index.id}".encode()).hexdigest()[:16]
        with ExitStack() as stack:
            stack.enter_context(self.folder.locked())
            turn = os.open(self.folder.drafts / label, os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, turn)
            locks.wait_for_lock(turn, give_up=lambda: False)
            stack.callback(locks.unlock, turn)
            yield LocalSink(self, name, index, self.folder.lasting_draft(label))
