"""A bucket as a `Repository`. docs/snapshots.md describes its keys."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptscope.checkpoint.errors import Damaged, Missing
from ckptscope.store import formats, record, repository
from ckptscope.store.folder import NAME, check_name
from ckptscope.store.formats import Chunk
from ckptscope.store.record import PIECE
from ckptscope.store.remote import urls
from ckptscope.store.repository import Blob, Index
from ckptscope.text import printable

_INDEX_MAGIC = b"CKPTINDX"
_KEY_FILE = formats.KEY_BYTES + formats.SEAL.size


class _Snapshot:
    """It is both the `Source` and the `Sink`."""

    def __init__(self, remote: "Remote", name: str, index: Index) -> None:
        self._remote, self._bucket, self._name, self.index = remote, remote.bucket, name, index
        self._parts = f"parts/{index.id}"

    def _key(self, blob: Blob) -> str:
        if isinstance(blob, Chunk):
            return f"chunks/{blob.name}"
        return f"{self._parts}/{blob.part}.{blob.offset // PIECE}"

    def read(self, blob: Blob) -> memoryview:
        origin = f"{self._remote}/{self._key(blob)}"
        if (content := self._bucket.get(self._key(blob), blob.file_bytes)) is None:
            raise formats.damage(origin, "is missing")
        return repository.check(content, blob, origin)

    def has(self, blob: Blob) -> bool:
        if not self._remote.reads_back:
            return self._bucket.size(self._key(blob)) == blob.file_bytes
        with suppress(Damaged):
            return bool(self.read(blob))
        return False

    def write(self, blob: Blob, content: memoryview) -> None:
        self._bucket.put(self._key(blob), content, replace=True)

    def publish(self, replace: bool) -> None:
        body = self.index.key.ljust(_KEY_FILE, b"\0") + self.index.record
        content = memoryview(formats.sealed(_INDEX_MAGIC, body))
        try:
            self._bucket.put(f"snapshots/{self._name}", content, replace)
        except FileExistsError:
            if not repository.holds(self._remote, self._name, self.index):
                raise repository.taken(self._remote, self._name) from None


class Remote:
    """With `reads_back`, an object that is there already counts only once it has been checked."""

    def __init__(self, url: str, reads_back: bool = False) -> None:
        self.bucket, self.reads_back = urls.open_bucket(url), reads_back
        self._url = printable(url.rstrip("/"))

    def __str__(self) -> str:
        return self._url

    def names(self) -> list[str]:
        return [*filter(NAME.fullmatch, self.bucket.names("snapshots"))]

    def index(self, name: str) -> Index | None:
        check_name(name)
        key = f"snapshots/{name}"
        if (content := self.bucket.get(key, formats.LARGEST_FILE)) is None:
            return None
        body = formats.unsealed(content, _INDEX_MAGIC, origin := f"{self}/{key}")
        record.decode(body[_KEY_FILE:], origin)
        if has_key := any(body[:_KEY_FILE]):
            formats.unsealed(body[:_KEY_FILE], formats.KEY_MAGIC, origin)
        return Index(bytes(body[_KEY_FILE:]), bytes(body[:_KEY_FILE]) * has_key)

    @contextmanager
    def source(self, name: str) -> Iterator[_Snapshot]:
        if not (index := self.index(name)):
            there = ", ".join(self.names()) or "none"
            raise Missing(f"{self} has no snapshot {name}. It has: {there}.")
        yield _Snapshot(self, name, index)

    @contextmanager
    def sink(self, name: str, index: Index) -> Iterator[_Snapshot]:
        yield _Snapshot(self, name, index)
