"""The image: the staging buffer in which a checkpointed process holds its GPU state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from ckptscope.checkpoint.driver.results import no_image
from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.process import Process
from ckptscope.errors import Error
from ckptscope.image.bounds import Bounds, locate
from ckptscope.image.memory import Memory
from ckptscope.interrupts import Deferred

Advance = Callable[[int], None]  # is told of each run of bytes that has been dealt with


class Image(ABC):
    bounds: Bounds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def read_into(self, into: memoryview, offset: int) -> None:
        """The range must be inside the image. Several threads may read at once."""

    @abstractmethod
    def confirm(self) -> None:
        """Raise an error unless what has been read so far was the image."""

    def check_range(self, offset: int, length: int) -> None:
        if offset < 0 or offset + length > self.bounds.length:
            raise Refused(
                f"{length} bytes at offset {offset:#x} are not inside the image, which ends at "
                f"{self.bounds.length:#x}. Nothing was changed. `image find` gives offsets."
            )

    def read(self, offset: int, length: int) -> bytes:
        self.check_range(offset, length)
        data = bytearray(length)
        self.read_into(memoryview(data), offset)
        return bytes(data)


class LiveImage(Image):
    def __init__(self, pid: int) -> None:
        self._process = Process(pid)
        self.pid = self._process.pid
        if (state := self._process.state()) != "checkpointed":
            raise no_image(self.pid, state)
        self._memory = Memory(self.pid)
        try:
            self.bounds = locate(self.pid, self._memory)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._memory.close()

    def _gone(self, doing: str) -> Error:
        return Error(
            f"The image of process {self.pid} went away while it was being {doing}. The process "
            "was restored, or has exited. Checkpoint it again."
        )

    def read_into(self, into: memoryview, offset: int) -> None:
        if not self._memory.read_into(into, self.bounds.address + offset):
            raise self._gone("read")

    def confirm(self) -> None:
        if self._process.state() != "checkpointed":
            raise self._gone("read")

    def write(self, offset: int, data: bytes, *, force: bool = False) -> bytes:
        """Returns the bytes that were there. `force` accepts bounds that are an estimate."""
        if not (self.bounds.exact or force):
            raise Refused(
                f"Cannot write to the image of {self.pid}: its bounds are an estimate, so this "
                "could be the program's own memory. Nothing was changed. Start the program with "
                "`ckptscope run`, or pass --force to risk it."
            )
        old = self.read(offset, len(data))
        self.confirm()
        with Deferred():
            written = self._memory.write(self.bounds.address + offset, data)
            if not written or self._process.state() != "checkpointed":
                raise self._gone("written, so the value may not have reached the GPU")
        return old
