"""The bytes of an image: the GPU state that a suspended process holds in host memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from ckptscope.checkpoint.errors import Missing, Refused
from ckptscope.image.bounds import Bounds

Advance = Callable[[int], None]  # is told of each run of bytes that has been dealt with


class Allocation(NamedTuple):
    """Where one piece of the process's memory lies in the image."""

    offset: int
    length: int
    memory: str  # device; host, which the driver pinned; or direct, which that path moved
    handle: int  # the driver's; 0 for the direct path's memory
    gpu_address: int | None

    def as_json(self) -> dict[str, object]:
        return {"bytes" if key == "length" else key: value for key, value in self._asdict().items()}


class ImageSource(ABC):
    """An image's bytes: the driver's staging buffer, and then the direct path's `allocations`."""

    bounds: Bounds  # the address is the staging buffer's, and the length is that of the whole
    staging_bytes: int
    allocations: Sequence[Allocation] = ()
    owners: Sequence[int] = ()  # whose images hold the memory that this process has imported

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def read_into(self, into: memoryview, offset: int) -> None:
        """Fill the buffer from a range inside the image. Several threads may read at once."""

    @abstractmethod
    def confirm(self) -> None:
        """Raise an error unless what has been read so far was the image."""

    def check_range(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.bounds.length:
            raise Refused(
                f"{length} bytes at offset {offset:#x} are not inside the image, which ends at "
                f"{self.bounds.length:#x}. Nothing was changed. `image find` gives offsets."
            )

    def read(self, offset: int, length: int) -> bytes:
        self.check_range(offset, length)
        data = bytearray(length)
        self.read_into(memoryview(data), offset)
        return bytes(data)

    def offset_of(self, gpu_address: int) -> int:
        for each in self.allocations:
            if each.gpu_address is not None and 0 <= gpu_address - each.gpu_address < each.length:
                return each.offset + gpu_address - each.gpu_address
        raise Missing(
            f"The direct path has not moved the memory at GPU address {gpu_address:#x}, so its "
            "place in the image is not known. `image map` lists what is, and `image find` gives "
            f"the offsets of the rest. {self.describe_imports()}".rstrip(),
        )

    def describe_imports(self) -> str:
        listed = " or ".join(map(str, self.owners))
        return listed and f"Memory that it has imported is only in the image of process {listed}."
