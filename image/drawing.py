"""Draw an image's anatomy in a terminal."""

from collections.abc import Sequence

from ckptscope import text
from ckptscope.image.anatomy import Anatomy
from ckptscope.image.base import Allocation
from ckptscope.image.bounds import PAGE, SOURCES
from ckptscope.image.pages import CLASSES

_MARKS = ".:C#"  # by class
_COLUMNS, _MOST_ROWS = 64, 20


def lines(anatomy: Anatomy) -> list[str]:
    address, length, source = anatomy.bounds
    cell, cells = anatomy.cells(_COLUMNS * _MOST_ROWS)
    marks, pages = "".join(_MARKS[shown] for shown in cells), anatomy.pages
    where = f" at {address:#x}" if address else ""
    return [
        f"An image of {text.size(length)}{where}. Its bounds are {SOURCES[source]}.",
        "",
        *(
            f"{at * cell:#12x}  {marks[at : at + _COLUMNS]}"
            for at in range(0, len(marks), _COLUMNS)
        ),
        "",
        f"A mark is {text.size(cell)}: code if any of it is, and zeros only if all of it is.",
        *(
            f"{mark} {name:7}{n:9} pages {text.size(n * PAGE):>10} {n / sum(pages):7.1%}"
            for mark, name, n in zip(_MARKS, CLASSES, pages, strict=True)
        ),
    ]


def allocation_table(
    anatomy: Anatomy, placed: Sequence[Allocation]
) -> tuple[list[str], list[list[str]], int]:
    rows = []
    for each in placed:
        pages = anatomy.pages_within(each.offset, each.length)
        rows.append(
            [
                f"{each.offset:#x}",
                each.memory,
                f"{each.handle:#x}" if each.handle else "-",
                "-" if each.gpu_address is None else f"{each.gpu_address:#x}",
                text.size(each.length),
                *(f"{count / sum(pages):.1%}" if count else "-" for count in pages),
            ]
        )
    return ["offset", "memory", "handle", "GPU address", "size", *CLASSES], rows, 4
