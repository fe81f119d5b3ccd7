"""Pair the processes of two captures, like with like."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import product

from ckptscope.analysis.diff.sides import Rank, Shapes
from ckptscope.decoders.phases import RUNNING

Pair = tuple[Rank | None, Rank | None]


def _size(rank: Rank, shapes: Shapes) -> int:
    """Return the most memory that the calls of any one of its phases dealt with."""
    phases = [calls for (name, _), calls in rank.stretches.items() if name != RUNNING]
    first_few = (phases or list(rank.stretches.values()))[:8]
    return max(sum(shapes.shapes[n].size for n in calls.shapes.tolist()) for calls in first_few)


def _by_key(a: list[Rank], b: list[Rank], key: Callable[[Rank], Hashable]) -> list[Pair]:
    """Take out of both lists the ranks whose key is theirs alone on each side."""
    ours, theirs = (Counter(map(key, side)) for side in (a, b))
    partners = {key(rank): rank for rank in b}
    pairs = [(r, partners[key(r)]) for r in a if key(r) and ours[key(r)] == theirs[key(r)] == 1]
    for left, right in pairs:
        a.remove(left)
        b.remove(right)
    return list(pairs)


def pair_ranks(a: Sequence[Rank], b: Sequence[Rank], shapes: Shapes, same_run: bool) -> list[Pair]:
    """Pair by pid within one run, then by command line, then by size: who began first is luck."""
    a, b = list(a), list(b)
    pairs = _by_key(a, b, lambda rank: rank.pid) if same_run else []
    pairs += _by_key(a, b, lambda rank: tuple(rank.command))
    if len(a) > 1 or len(b) > 1:
        sizes = {id(rank): math.log1p(_size(rank, shapes)) for rank in (*a, *b)}
        a.sort(key=lambda rank: sizes[id(rank)])
        b.sort(key=lambda rank: sizes[id(rank)])
        while a and b and len(a) != len(b):
            left, right = min(product(a, b), key=lambda p: abs(sizes[id(p[0])] - sizes[id(p[1])]))
            pairs.append((left, right))
            a.remove(left)
            b.remove(right)
    if len(a) == len(b):
        return [*pairs, *zip(a, b, strict=True)]
    return [*pairs, *((rank, None) for rank in a), *((None, rank) for rank in b)]
