"""Find bytes in an image, at any alignment."""

import heapq
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt

from ckptscope.image.base import Advance, ImageSource
from ckptscope.image.bounds import PAGE
from ckptscope.image.pages import CLASSES, classify
from ckptscope.image.scan import CHUNK, Bytes, scan

if TYPE_CHECKING:
    from ckptscope.image.kernels import Kernel

ALONE = 256  # bytes of zeros on each side of a match that stands alone
_BLOCK = 1 << 18
Offsets = npt.NDArray[np.int64]


class Match(NamedTuple):
    offset: int
    page: str  # the class of the page in which it begins
    alone: bool


class CodeMatch(NamedTuple):
    offset: int
    page: str
    kernel: str
    architecture: str
    same: float  # the share of its instructions that match, since many kernels begin alike


def _starts(data: Bytes, needle: bytes, first: int, last: int) -> Offsets:
    """Two bytes rule out nearly every place. Zeros are everywhere, so they are asked last."""
    order = sorted(range(len(needle)), key=lambda at: (needle[at] == 0, needle.count(needle[at])))
    a, b, *others = order if len(order) > 1 else order * 2
    likely = (data[first + a : last + a] == needle[a]) & (data[first + b : last + b] == needle[b])
    starts = np.flatnonzero(likely) + first
    for at in others:
        if not len(starts):
            break
        starts = starts[data[starts + at] == needle[at]]
    return starts


def _not_crowded(data: Bytes, starts: Offsets, length: int) -> Offsets:
    """Drops those with a neighbour inside this chunk, so that few are left to read one by one."""
    low = max(int(starts[0]) - ALONE, 0)
    used = np.concatenate([[0], np.cumsum(data[low : starts[-1] + length + ALONE] != 0)])

    def before(shift: int) -> Offsets:
        return np.asarray(used[(starts - low + shift).clip(0, len(used) - 1)])

    clear = (before(-ALONE) == before(0)) & (before(length) == before(length + ALONE))
    return np.asarray(starts[clear])


def _describe(image: ImageSource, offset: int, length: int) -> Match:
    end, page = image.bounds.length, offset - offset % PAGE
    before = image.read(max(offset - ALONE, 0), min(offset, ALONE))
    after = image.read(offset + length, min(ALONE, end - offset - length))
    around = np.frombuffer(image.read(page, min(PAGE, end - page)).ljust(PAGE, b"\0"), np.uint8)
    return Match(offset, CLASSES[classify(around)[0]], not any(before + after))


def _matches(
    image: ImageSource, needles: Sequence[bytes], alone: bool, most: int, advance: Advance
) -> Generator[tuple[int, Match], None, None]:
    def in_chunk(offset: int, data: Bytes) -> list[tuple[int, int]]:
        found: list[tuple[int, int]] = []
        for first in range(0, CHUNK, _BLOCK):
            for index, needle in enumerate(needles):
                last = min(first + _BLOCK, image.bounds.length - offset - len(needle) + 1)
                starts = _starts(data, needle, first, max(first, last))
                if alone and len(starts):
                    starts = _not_crowded(data, starts, len(needle))
                # Up to ALONE at the chunk's start may yet turn out to have a neighbour.
                found += [(offset + at, index) for at in starts[: most + ALONE].tolist()]
            if len(found) >= most + ALONE * len(needles):
                break
        return sorted(found)

    for found in scan(image, in_chunk, advance, max(map(len, needles)) + ALONE):
        for offset, index in found:
            match = _describe(image, offset, len(needles[index]))
            if match.alone or not alone:
                yield index, match


def find(
    image: ImageSource,
    needle: bytes,
    alone: bool = False,
    most: int = 100,
    advance: Advance = lambda _: None,
) -> list[Match]:
    """The first `most` matches. With `alone`, only those that have nothing but zeros near them."""
    with closing(_matches(image, [needle], alone, most, advance)) as matches:
        found = [match for _, match in islice(matches, most)]
    image.confirm()
    return found


def find_code(
    image: ImageSource,
    kernels: Sequence["Kernel"],
    most: int = 100,
    advance: Advance = lambda _: None,
) -> list[CodeMatch]:
    """The `most` best places that hold the signature of one of the kernels."""
    signatures = [kernel.signature() for kernel in kernels]
    needles = list(dict.fromkeys(needle for _, needle in signatures))

    def compared(kernel: "Kernel", offset: int, page: str) -> CodeMatch:
        loaded = image.read(offset, min(len(kernel.code), image.bounds.length - offset))
        return CodeMatch(offset, page, kernel.name, kernel.architecture, kernel.likeness(loaded))

    candidates = (
        compared(kernel, match.offset - skipped, match.page)
        for index, match in _matches(image, needles, False, CHUNK, advance)
        for kernel, (skipped, needle) in zip(kernels, signatures, strict=True)
        if needle == needles[index] and match.offset >= skipped
    )
    found = heapq.nlargest(most, candidates, key=lambda match: match.same)
    image.confirm()
    return found
