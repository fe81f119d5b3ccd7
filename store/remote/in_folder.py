"""A folder as a bucket. obstore's own would neither sync its files nor keep them private."""

import os
from contextlib import suppress
from pathlib import Path

from ckptscope.checkpoint.errors import Damaged
from ckptscope.store import formats
from ckptscope.store.folder import check_ours, names_in, sync, write_whole


class FolderBucket:
    def __init__(self, path: str) -> None:
        self._path = Path(path)
        with suppress(FileNotFoundError):
            for part in ("snapshots", "parts"):
                check_ours(self._path / part)

    def names(self, folder: str) -> list[str]:
        return names_in(self._path / folder)

    def size(self, key: str) -> int | None:
        with suppress(FileNotFoundError):
            return (self._path / key).stat().st_size
        return None

    def get(self, key: str, most: int) -> memoryview | None:
        with suppress(Damaged), formats.open_stored(self._path / key) as file:
            return memoryview(file.read() if os.fstat(file.fileno()).st_size <= most else b"")
        return None

    def put(self, key: str, content: memoryview, replace: bool) -> None:
        for folder in reversed(Path(key).parents):
            self._make(self._path / folder)
        self._make(drafts := self._path / "drafts")
        write_whole(path := self._path / key, content, drafts, replace)
        sync(path.parent)

    def _make(self, folder: Path) -> None:
        with suppress(FileExistsError):
            folder.mkdir(0o700)
            sync(folder.parent)
