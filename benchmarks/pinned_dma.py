"""Can the floor be passed by moving the data ourselves, by pinned DMA, around the driver's cycle?

The data lives in memory from the driver's virtual-memory API, so its pages can be released and
made again at the same addresses. This is the best case: the program does it itself, with no other
thread using the GPU, and the host buffer is faulted in already. The accelerator runs in the same
process for comparison, and also moves the context in the other two cases.

Usage: ckptscope run --keep -- python benchmarks/pinned_dma.py [SIZE [REPEAT]]
"""

import ctypes
import mmap
import os
import struct
import sys
import time
from collections.abc import Callable
from statistics import median

from timing import act

from ckptscope.checkpoint.accelerator import prepare
from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.experiments.measure.cuda import u64
from ckptscope.experiments.measure.worker import Worker
from ckptscope.text import GIB, parse_size

ON_DEVICE_0 = struct.pack("<iiii16x", 1, 0, 1, 0)  # CUmemAllocationProp: pinned, on the device
READ_WRITE = struct.pack("<iii", 1, 0, 3)  # CUmemAccessDesc


class Movable(Worker):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.call, base = self._cuda.call, u64()
        self.call("cuMemAddressReserve", ctypes.byref(base), u64(length), u64(0), u64(0), u64(0))
        self._blocks = [(base.value + at, GIB // 8) for at in range(0, length, GIB)]
        self._host = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
        self._host.madvise(mmap.MADV_HUGEPAGE)
        host = ctypes.addressof(ctypes.c_char.from_buffer(self._host))
        ctypes.memset(host, 1, length)
        self.pairs = [(u64(base.value + at), u64(host + at)) for at in range(0, length, GIB)]
        for gpu, _ in self.pairs:
            self.back(gpu)

    def back(self, gpu: u64) -> None:
        pages = u64()
        self.call("cuMemCreate", ctypes.byref(pages), u64(GIB), ON_DEVICE_0, u64(0))
        self.call("cuMemMap", gpu, u64(GIB), u64(0), pages, u64(0))
        self.call("cuMemSetAccess", gpu, u64(GIB), READ_WRITE, u64(1))
        self.call("cuMemRelease", pages)

    def pin(self, host: u64) -> None:
        self.call("cuMemHostRegister_v2", host, u64(GIB), 0)

    def unpin(self) -> None:
        for _, host in self.pairs:
            self.call("cuMemHostUnregister", host)

    def move_out(self, pin: bool) -> None:
        """Pinning one block overlaps the DMA of the one before."""
        for gpu, host in self.pairs:
            if pin:
                self.pin(host)
            self.call("cuMemcpyDtoHAsync_v2", host, gpu, u64(GIB), None)
        self.call("cuCtxSynchronize")
        for gpu, _ in self.pairs:
            self.call("cuMemUnmap", gpu, u64(GIB))
        if pin:
            self.unpin()

    def move_in(self, pin: bool) -> None:
        for gpu, host in self.pairs:
            self.back(gpu)
            if pin:
                self.pin(host)
            self.call("cuMemcpyHtoDAsync_v2", gpu, host, u64(GIB), None)
        self.call("cuCtxSynchronize")


def timed(step: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    step(*arguments)
    return time.perf_counter() - began


def main(size: str = "16GiB", repeat: str = "3") -> None:
    length = parse_size(size) // GIB * GIB
    worker, seed = Movable(length), 0
    pinned = worker.ceilings(GIB // 4)
    print({name: round(rate / GIB, 1) for name, rate in pinned.items()})
    for way in ("accelerator", "own DMA, pinned as it goes", "own DMA, pinned throughout"):
        own, pin, runs = way != "accelerator", way.endswith("goes"), []
        if own and not pin:
            print(
                f"pinning it all: {timed(lambda: [worker.pin(h) for _, h in worker.pairs]):.2f} s"
            )
        for _ in range(int(repeat) + 1):
            worker.fill(seed := seed + 1)
            out = timed(worker.move_out, pin) if own else 0.0
            checkpoint = act(os.getpid(), Action.LOCK, Action.CHECKPOINT)
            restore = act(os.getpid(), Action.RESTORE, Action.UNLOCK)
            runs.append((out, checkpoint, restore, timed(worker.move_in, pin) if own else 0.0))
            if pin:
                worker.unpin()
            assert worker.check(seed) == 0
            prepare.await_background(os.getpid())
        out, checkpoint, restore, back = map(median, zip(*runs[1:], strict=True))
        shares = (
            length / (out + checkpoint) / pinned["pinned_out"],
            length / (restore + back) / pinned["pinned_in"],
        )
        print(
            f"{way}: out {out:.2f} + checkpoint {checkpoint:.2f} s ({shares[0]:.0%} of pinned);",
            end=" ",
        )
        print(f"restore {restore:.2f} + in {back:.2f} s ({shares[1]:.0%}); verified")


if __name__ == "__main__":
    main(*sys.argv[1:])
