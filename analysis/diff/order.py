"""Align two lists of calls by their names."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import takewhile
from typing import NamedTuple

_MAX_ALIGNED = 4_000_000  # pairs of calls: aligning takes time in proportion to them or worse


class Edit(NamedTuple):
    """From these positions on, A made the calls `a` where B made the calls `b`."""

    a_index: int
    b_index: int
    a: list[str]
    b: list[str]


def _shared(a: Iterator[str], b: Iterator[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, a, b)))


def edits(a: list[str], b: list[str]) -> list[Edit]:
    """What turns `a` into `b`. A stretch too long to align is one edit."""
    front = _shared(iter(a), iter(b))
    back = _shared(reversed(a[front:]), reversed(b[front:]))
    a, b = a[front : len(a) - back], b[front : len(b) - back]
    if len(a) * len(b) > _MAX_ALIGNED:
        return [Edit(front, front, a, b)]
    # Leaving the commonest names out as anchors keeps long, repetitive stretches quick.
    steps = SequenceMatcher(None, a, b, autojunk=len(a) * len(b) > _MAX_ALIGNED // 8).get_opcodes()
    return [
        Edit(front + i, front + j, a[i:i_end], b[j:j_end])
        for step, i, i_end, j, j_end in steps
        if step != "equal"
    ]


def unedited(found: Sequence[Edit], length_of_a: int) -> Iterator[tuple[slice, slice]]:
    """Yield the stretches of A and of B that lie between the edits, and so are alike."""
    i = j = 0
    for edit in found:
        yield slice(i, edit.a_index), slice(j, edit.b_index)
        i, j = edit.a_index + len(edit.a), edit.b_index + len(edit.b)
    yield slice(i, length_of_a), slice(j, j + length_of_a - i)
