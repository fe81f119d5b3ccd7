"""The Python API for an image, live or saved."""

import os
from pathlib import Path
from typing import Self

from ckptscope.errors import UsageError
from ckptscope.image import anatomy, saved, search
from ckptscope.image.base import Advance, Allocation, ImageSource
from ckptscope.image.live import LiveImage


def _ignore(_: int) -> None:
    pass


class Image:
    """The GPU state of a suspended process, as one run of bytes. `open_image` makes one.

    Offsets count from its start. The driver's staging buffer comes first, and then each range of
    GPU memory that the direct path has moved. Use it in a `with` block, or call `close`.

    The methods that go through all of it call `progress(count)` for each run of bytes.

    Attributes:
        size: Its length in bytes.
        bounds: How it was found: "shim" and "driver" are exact, and "estimate" is not.
        allocations: The `offset`, `length` and `gpu_address` of each range of the direct path.
    """

    def __init__(self, source: ImageSource) -> None:
        self._source = source
        self.size: int = source.bounds.length
        self.bounds: str = source.bounds.source
        self.allocations: list[Allocation] = list(source.allocations)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the process's memory, or of the file."""
        self._source.close()

    def offset_of(self, gpu_address: int) -> int:
        """Return the offset of a GPU pointer into memory that the direct path has moved."""
        return self._source.offset_of(gpu_address)

    def read(self, offset: int, length: int) -> bytes:
        """Return `length` bytes. An error is raised if the process has been resumed meanwhile."""
        data = self._source.read(offset, length)
        self._source.confirm()
        return data

    def write(self, offset: int, data: bytes, *, force: bool = False) -> bytes:
        """Replace bytes, and return those that were there. The GPU gets them at the restore.

        Where the bounds are an estimate this is refused, unless it is forced.
        """
        if not isinstance(self._source, LiveImage):
            raise UsageError("A saved image is only for looking at. Open the process to edit it.")
        return self._source.write(offset, bytes(data), force=force)

    def find(
        self, needle: bytes, *, alone: bool = False, limit: int = 100, progress: Advance = _ignore
    ) -> list[search.Match]:
        """Return the first `limit` places, at any alignment, that hold these bytes.

        Each has an `offset`. With `alone`, only those with 256 zeros on each side count.
        """
        if not needle:
            raise UsageError("There is nothing to look for. Give at least one byte.")
        return search.find(self._source, bytes(needle), alone, limit, progress)

    def find_kernel(
        self,
        name: str,
        binary: str | os.PathLike[str],
        *,
        limit: int = 100,
        progress: Advance = _ignore,
    ) -> list[search.CodeMatch]:
        """Return the places that hold a kernel of a cubin, fatbin, executable or library.

        Each has an `offset`, and `same` is the share of its instructions that match. The best
        comes first.
        """
        from ckptscope.image.kernels import find_kernels

        return search.find_code(self._source, find_kernels(Path(binary), name), limit, progress)

    def map(self, *, progress: Advance = _ignore) -> anatomy.Anatomy:
        """Classify each 4 KiB page as zeros, sparse, code or dense.

        The result's `as_json()` has the totals, and the regions of each class.
        """
        return anatomy.survey(self._source, progress)

    def save(self, path: str | os.PathLike[str], *, progress: Advance = _ignore) -> int:
        """Copy the image to a sparse, private file, and return how many bytes had to be stored.

        `open_image` opens that file too. No process can be restored from it.
        """
        return saved.save(self._source, Path(path), progress)


def open_image(target: int | str | os.PathLike[str]) -> Image:
    """Open the GPU state of a checkpointed or parked process, by its pid, or a saved image's file.

    Opening a process takes the right to debug it.

    Raises:
        Refused: The process is in a state in which it has no image.
        Error: The file is not a saved image.
    """
    return Image(LiveImage(target) if isinstance(target, int) else saved.SavedImage(Path(target)))
