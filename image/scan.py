"""Run a function over an image, a chunk at a time, on a few threads and in fixed memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from ckptscope.image.base import Advance, ImageSource
from ckptscope.image.bounds import PAGE
from ckptscope.text import MIB

CHUNK = 4 * MIB
_MAX_THREADS = 4  # beyond this they wait for the interpreter's lock
Bytes = npt.NDArray[np.uint8]
Result = TypeVar("Result")


def scan(
    image: ImageSource, work: Callable[[int, Bytes], Result], advance: Advance, overlap: int = 0
) -> Iterator[Result]:
    """In order, what `work` makes of each chunk's offset and bytes.

    The bytes run `overlap` into the next chunk, and zeros fill their last page.
    """
    length, mine = image.bounds.length, threading.local()

    def one(offset: int) -> Result:
        if not hasattr(mine, "buffer"):
            mine.buffer = np.empty(CHUNK + overlap + PAGE, np.uint8)
        step = min(CHUNK + overlap, length - offset)
        data = mine.buffer[: step + -step % PAGE]
        image.read_into(data[:step].data, offset)
        data[step:] = 0
        return work(offset, data)

    threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    offsets = range(0, length, CHUNK)
    ahead: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for index, offset in enumerate(offsets):
            for later in offsets[index + len(ahead) : index + 2 * threads]:
                ahead.append(pool.submit(one, later))
            result = ahead.popleft().result()
            advance(min(CHUNK, length - offset))
            yield result
