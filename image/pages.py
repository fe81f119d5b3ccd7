"""Tell from its bytes what a 4 KiB page of an image holds."""

import numpy as np
import numpy.typing as npt

from ckptscope.image.bounds import PAGE
from ckptscope.image.scan import Bytes

CLASSES = ("zeros", "sparse", "code", "dense")
ZEROS, SPARSE, CODE, DENSE = range(len(CLASSES))

_WORDS = PAGE // 4
_SPARSE_WORDS = _WORDS // 4
# Since Volta an instruction is four words. In most, the last word's two top bits are clear and it
# names no read barrier (7), and the first word names no predicate (7).
_CONTROL_MASK, _CONTROL = 0xC00E0000, 0x000E0000
_PREDICATE_MASK = _PREDICATE = 0x7000
_FEWEST_INSTRUCTIONS = 8  # a kernel is padded to at least 16

Flags = npt.NDArray[np.bool_]
Counts = npt.NDArray[np.int64]


def _by_lane(flags: Flags) -> Counts:
    """For each page, how many of its words 0, 4, 8... are flagged; of 1, 5, 9...; and so on."""
    # Eight one-byte sums to each addition. None of them passes 128.
    sums = flags.view(np.uint64).sum(axis=1, dtype=np.uint64).view(np.uint8).reshape(-1, 8)
    return np.asarray(sums[:, :4].astype(np.int64) + sums[:, 4:])


def _is_code(words: npt.NDArray[np.uint32], used: Counts) -> Flags:
    """Allocations are packed end to end, so an instruction may begin at any word."""
    control = words & _CONTROL_MASK == _CONTROL
    hits = _by_lane(control)
    lane, best = hits.argmax(axis=1), hits.max(axis=1)
    enough = np.maximum(used.max(axis=1) // 4, _FEWEST_INSTRUCTIONS)
    found: Flags = (best >= enough) & (hits.sum(axis=1) - best <= best // 2)
    if len(maybe := np.flatnonzero(found)):
        predicated = np.roll(words[maybe] & _PREDICATE_MASK == _PREDICATE, 3, axis=1)
        both = _by_lane(predicated & control[maybe])[np.arange(len(maybe)), lane[maybe]]
        found[maybe] = both >= best[maybe] // 2
    return found


def classify(data: Bytes) -> Bytes:
    """An index into CLASSES for each page. Sparse: under a quarter of its words are not zero."""
    words = data.view(np.uint32).reshape(-1, _WORDS)
    used = _by_lane(words != 0)
    total = used.sum(axis=1)
    classes = np.where(total < _SPARSE_WORDS, SPARSE, DENSE).astype(np.uint8)
    classes[total == 0] = ZEROS
    if total.any():
        classes[_is_code(words, used)] = CODE
    return classes
