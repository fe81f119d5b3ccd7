"""The image of a suspended process, read from its memory."""

import bisect
from collections.abc import Iterator

from ckptscope.checkpoint.coordination.hold import holding
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.results import no_image
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.shim import channel, store
from ckptscope.checkpoint.shim.status import ShimStatus
from ckptscope.errors import Error
from ckptscope.image.away import CHUNK, Away
from ckptscope.image.base import Allocation, ImageSource
from ckptscope.image.bounds import Bounds, locate
from ckptscope.image.memory import ProcessMemory
from ckptscope.interrupts import Deferred


def _is_evicted(shim: ShimStatus | None) -> bool:
    """A staging buffer that has gone to a store reads as zeros until it is mapped back."""
    return bool(shim and shim.store.staging_bytes)


class LiveImage(ImageSource):
    """The image of a process that is checkpointed or parked. A parked one has no staging buffer."""

    def __init__(self, pid: int) -> None:
        self._client = Client(pid)
        self.pid = self._client.pid
        with holding([self.pid]):  # so that its parts belong to one checkpoint
            shim = channel.ask_by(self._client)
            self._state = channel.refined(self._client.state(), shim)
            if self._state not in (State.CHECKPOINTED, State.PARKED):
                raise no_image(self.pid, self._state)
            self.owners = shim.sharing.owners if shim else ()
            self._memory = ProcessMemory(self.pid)
            try:
                if _is_evicted(shim):
                    store.recall(self.pid)
                self._away = Away(self.pid, self._memory, shim)
                self._lay_out()
            except BaseException:
                self.close()
                raise

    def _lay_out(self) -> None:
        is_parked = self._state == State.PARKED
        staging = Bounds(0, 0, "shim") if is_parked else locate(self.pid, self._memory)
        self.staging_bytes = end = staging.length
        self.allocations = []
        for gpu_address, length in self._away.ranges:
            start = end + -end % CHUNK
            self.allocations.append(Allocation(start, length, "direct", 0, gpu_address))
            end = start + length
        self.bounds = staging._replace(length=end)

    def close(self) -> None:
        self._memory.close()

    def _gone(self, doing: str) -> Error:
        return Error(
            f"The image of process {self.pid} went away while it was being {doing}. The process "
            "was restored or has exited, or its image was moved to a store. Open it again."
        )

    def _parts(self, offset: int, length: int) -> Iterator[tuple[slice, int, bool]]:
        """Split a range: each part's place in it, its address, and whether that is the GPU's."""
        if (count := min(length, self.staging_bytes - offset)) > 0:
            yield slice(count), self.bounds.address + offset, False
        index = bisect.bisect_right(self.allocations, offset, key=lambda each: each.offset)
        for each in self.allocations[max(index - 1, 0) :]:
            if each.offset >= offset + length:
                break
            first, last = max(offset, each.offset), min(offset + length, each.offset + each.length)
            if first < last and each.gpu_address is not None:
                address = each.gpu_address + first - each.offset
                yield slice(first - offset, last - offset), address, True

    def _padding(self, offset: int, length: int) -> slice:
        """The part of a range that lies between the staging buffer and the direct path's memory."""
        end = self.allocations[0].offset if self.allocations else 0
        first = max(self.staging_bytes - offset, 0)
        return slice(first, max(min(end - offset, length), first))

    def read_into(self, into: memoryview, offset: int) -> None:
        padding = into[self._padding(offset, len(into))]
        padding[:] = bytes(len(padding))
        for part, address, is_away in self._parts(offset, len(into)):
            if not (self._away if is_away else self._memory).read_into(into[part], address):
                raise self._gone("read")

    def _is_still_there(self) -> bool:
        shim = channel.ask_by(self._client)
        state = channel.refined(self._client.state(), shim)
        return state == self._state and not _is_evicted(shim) and self._away.refresh(shim)

    def confirm(self) -> None:
        if not self._is_still_there():
            raise self._gone("read")

    def write(self, offset: int, data: bytes, *, force: bool = False) -> bytes:
        """Replace bytes, and return the old ones. `force` accepts bounds that are an estimate."""
        if not (self.bounds.exact or force):
            raise Refused(
                f"Cannot write to the image of {self.pid}: its bounds are an estimate, so this "
                "could be the program's own memory. Nothing was changed. Start the program with "
                "`ckptscope run`.",
                options=["force"],
            )
        self.check_range(offset, len(data))
        if data[self._padding(offset, len(data))]:
            raise Refused(
                f"Offset {self.staging_bytes:#x} is the end of the staging buffer, and the padding "
                "after it is nobody's memory. Nothing was changed. Choose another offset."
            )
        with holding([self.pid]), Deferred():
            self.confirm()
            old = self.read(offset, len(data))
            for part, address, is_away in self._parts(offset, len(data)):
                if not (self._away if is_away else self._memory).write(address, data[part]):
                    raise self._gone("written, so the value may not have reached the GPU")
            if not self._is_still_there():  # NVIDIA's clients do not take the hold
                raise self._gone("written, so the value may not have reached the GPU")
        return old
