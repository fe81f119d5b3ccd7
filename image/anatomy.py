"""The anatomy of an image: how many pages of each class lie in each stretch of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ckptscope.image.base import Advance, ImageSource
from ckptscope.image.bounds import PAGE, Bounds
from ckptscope.image.pages import CLASSES, CODE, DENSE, SPARSE, ZEROS, Counts, classify
from ckptscope.image.scan import scan

_MAX_BINS = 1 << 14  # so that memory does not grow with the image


class Region(NamedTuple):
    """Neighbouring bins with the same classes in them."""

    offset: int
    length: int
    pages: list[int]  # by class


def named(pages: Sequence[int]) -> dict[str, int]:
    return dict(zip(CLASSES, pages, strict=True))


@dataclass
class Anatomy:
    """How many pages of each class lie in each bin, or equal stretch, of an image."""

    bounds: Bounds
    bin_bytes: int
    counts: Counts  # a row for each bin, and a column for each class

    @property
    def pages(self) -> list[int]:
        return list(self.counts.sum(axis=0).tolist())

    def pages_within(self, offset: int, length: int) -> list[int]:
        """Of the bins whose middle lies there."""
        first, last = (round(at / self.bin_bytes) for at in (offset, offset + length))
        return list(self.counts[first:last].sum(axis=0).tolist())

    def regions(self) -> list[Region]:
        present = self.counts > 0
        changes = np.flatnonzero((present[1:] != present[:-1]).any(axis=1)) + 1
        return [
            Region(
                first * self.bin_bytes,
                min(last * self.bin_bytes, self.bounds.length) - first * self.bin_bytes,
                self.counts[first:last].sum(axis=0).tolist(),
            )
            for first, last in pairwise([0, *changes.tolist(), len(self.counts)])
        ]

    def cells(self, most: int) -> tuple[int, list[int]]:
        """The bytes in a cell of a drawing, and each cell's class. Rare classes must show, so a
        cell is code if any page is, and zeros only if all are."""
        bins = 1 << (-(-len(self.counts) // most) - 1).bit_length()
        sums = np.add.reduceat(self.counts, np.arange(0, len(self.counts), bins))
        shown = np.select(
            [sums[:, CODE] > 0, sums[:, SPARSE] > sums[:, DENSE], sums[:, DENSE] > 0],
            [CODE, SPARSE, DENSE],
            ZEROS,
        )
        return bins * self.bin_bytes, shown.tolist()

    def as_json(self) -> dict[str, Any]:
        return {
            "pages": named(self.pages),
            "regions": [
                {"offset": offset, "bytes": length, "pages": named(pages)}
                for offset, length, pages in self.regions()
            ],
        }


def survey(image: ImageSource, advance: Advance = lambda _: None) -> Anatomy:
    pages = -(-image.bounds.length // PAGE)
    shift = (-(-pages // _MAX_BINS) - 1).bit_length()
    counts = np.zeros((((pages - 1) >> shift) + 1, len(CLASSES)), np.int64)
    done = 0
    for classes in scan(image, lambda _, data: classify(data), advance):
        np.add.at(counts, (np.arange(done, done + len(classes)) >> shift, classes), 1)
        done += len(classes)
    image.confirm()
    return Anatomy(image.bounds, PAGE << shift, counts)
