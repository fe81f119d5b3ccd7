"""The few things that a remote needs of an object store."""

from typing import Protocol

from ckptscope.errors import Error


class RemoteFailed(Error):
    """The remote cannot be reached, or failed."""

    code = "remote"


class Bucket(Protocol):
    """Objects by their keys. Several threads call these at once."""

    def names(self, folder: str) -> list[str]:
        """Return what follows `folder/` in each key that starts so."""

    def size(self, key: str) -> int | None: ...

    def get(self, key: str, most: int) -> memoryview | None:
        """Return the object, None if it is missing, or nothing if it has over `most` bytes."""

    def put(self, key: str, content: memoryview, replace: bool) -> None:
        """Make it appear whole and for good. Without `replace`, this may raise FileExistsError."""
