"""The process in which our own CUDA code runs, so that ckptscope itself never holds a context.

It reads a JSON array a line, `[method, arguments...]`, and answers `{"value": ...}` or
`{"error": ..., "no_gpu": ...}`. `workload.Workload` is the other end.
"""

import ctypes
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ckptscope.errors import Error
from ckptscope.experiments.measure.cuda import Cuda, NoGpu, u64
from ckptscope.text import GIB, MIB

_WORD = 8
_WORDS_PER_SEED = 1 << 40  # more than any GPU holds, so no word repeats between seeds
_WORTHLESS = 12345  # below every seed's words
_STEADY = 1 << 23  # the seed of data that never changes; no run has as many cycles
_ZERO_RUN = (2 * MIB, 64 * MIB)  # shorter in proportion below 1 GiB of data
_GRID = (2048, 256)
_CEILING_REPEATS = 7


class Worker:
    def __init__(self) -> None:
        self._cuda = Cuda()
        ptx = Path(__file__).with_name("pattern.ptx").read_bytes()
        self._pattern = self._cuda.load_kernel(ptx, "pattern")
        self._counter = self._cuda.allocate(_WORD)
        self._blocks: list[tuple[int, int]] = []  # address and words
        self._began = 0.0  # the long kernel

    def resize(self, length: int) -> None:
        while self._blocks:
            self._cuda.call("cuMemFree_v2", u64(self._blocks.pop()[0]))
        for start in range(0, length, GIB):
            words = -(-min(GIB, length - start) // _WORD)
            self._blocks.append((self._cuda.allocate(words * _WORD), words))
        # Every later "verified" rests on the check being able to fail, for every word.
        self.fill(1)
        if self.check(2) != sum(words for _, words in self._blocks) or self.check(1):
            raise Error("The workload's own check does not work on this GPU. Please report this.")

    def _runs(self, seed: int, zero_share: float) -> Iterator[tuple[int, int, bool]]:
        """Address, words, and whether they are zeros. Runs of zeros start on any word."""
        rng, zero, left = random.Random(seed), False, 0
        scale = min(1.0, sum(words for _, words in self._blocks) * _WORD / GIB)
        owed = 0.0  # words of data that would bring the share of zeros back to what was asked
        for address, words in self._blocks:
            while words:
                if not zero_share:
                    left = words
                elif not left:
                    zero = not zero
                    drawn = rng.uniform(*_ZERO_RUN) * scale / _WORD
                    left = int(drawn if zero else owed) + 1
                    owed += left * (1 / zero_share - 1) if zero else -left
                    left = max(left, 1)
                step = min(left, words)
                yield address, step, zero
                address, words, left = address + step * _WORD, words - step, left - step

    def _run_pattern(self, seed: int, zero_share: float, unchanged: float, counter: int) -> None:
        """The first `unchanged` share of the memory, and then its zeros too, ignore the seed."""
        done, steady_words = 0, int(sum(words for _, words in self._blocks) * unchanged)
        for address, words, zero in self._runs(_STEADY if unchanged else seed, zero_share):
            steady = min(max(steady_words - done, 0), words)
            for skipped, count, its_seed in ((0, steady, _STEADY), (steady, words - steady, seed)):
                start, stride = (0, 0) if zero else (its_seed * _WORDS_PER_SEED + done + skipped, 1)
                if count:
                    at = address + skipped * _WORD
                    self._cuda.launch(self._pattern, *_GRID, at, count, start, counter, stride)
            done += words

    def fill(self, seed: int, zero_share: float = 0.0, unchanged: float = 0.0) -> None:
        self._run_pattern(seed, zero_share, unchanged, 0)

    def check(self, seed: int, zero_share: float = 0.0, unchanged: float = 0.0) -> int:
        """How many words differ from what `fill` wrote."""
        wrong = u64(0)
        self._cuda.to_gpu(self._counter, ctypes.addressof(wrong), _WORD)
        self._run_pattern(seed, zero_share, unchanged, self._counter)
        self._cuda.to_host(self._counter, ctypes.addressof(wrong), _WORD)
        return wrong.value

    def make_worthless(self) -> None:
        """Fill the data with one word, and have our own shim discard chunks of that word."""
        word = u64()
        for address, words in self._blocks:
            self._cuda.launch(self._pattern, *_GRID, address, words, _WORTHLESS, 0, 0)
            self._cuda.to_host(address, ctypes.addressof(word), _WORD)
        ctypes.CDLL(None).ckptscope_discard_chunks_of(word)

    def begin_long_kernel(self) -> None:
        """Have a single thread read the first block."""
        self._began = time.perf_counter()
        self._cuda.begin(self._pattern, 1, 1, *self._blocks[0], 0, self._counter, 1)

    def end_long_kernel(self) -> float:
        self._cuda.call("cuCtxSynchronize")
        return time.perf_counter() - self._began

    def time_tiny_kernel(self) -> float:
        began = time.perf_counter()
        self._cuda.launch(self._pattern, 1, 1, self._counter, 1, 0, 0, 1)
        return time.perf_counter() - began

    def ceilings(self, length: int) -> dict[str, float]:
        cuda = self._cuda
        gpu, pinned = cuda.allocate(length), cuda.allocate(length, "cuMemAllocHost_v2")
        pageable = ctypes.create_string_buffer(length)

        def rate(copy: Callable[[int, int, int], None], host: int) -> float:
            times = []
            for _ in range(1 + _CEILING_REPEATS):
                began = time.perf_counter()
                copy(gpu, host, length)
                times.append(time.perf_counter() - began)
            return length / statistics.median(times[1:])  # the first wakes the link and faults

        rates = {
            f"{memory}_{direction}": rate(copy, host)
            for memory, host in (("pinned", pinned), ("pageable", ctypes.addressof(pageable)))
            for direction, copy in (("out", cuda.to_host), ("in", cuda.to_gpu))
        }
        cuda.call("cuMemFreeHost", u64(pinned))
        cuda.call("cuMemFree_v2", u64(gpu))
        return rates


def serve() -> None:
    worker = None
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            worker = worker or Worker()
            answer = {"value": getattr(worker, method)(*arguments)}
        except (Error, MemoryError) as error:
            answer = {"error": str(error) or "Out of host memory.", "no_gpu": type(error) is NoGpu}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve()
