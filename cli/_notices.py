"""What a reader of a capture must be told about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckptscope.cli._output import note
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.reader import CaptureFile


@contextmanager
def reading(path: Path, beside: CaptureFile | None = None) -> Iterator[CaptureFile]:
    """Open a capture, and print its warnings: first those known at once, then those found in it.

    The notice about its table is not repeated if the capture `beside` it had the same.
    """
    capture = CaptureFile(path)
    driver = capture.meta.get("driver")
    told = capture.warnings
    is_repeat = beside and beside.meta.get("driver") == driver
    notice = None if is_repeat else tables.notice(driver, tables.select(driver))
    for message in filter(None, [*told, notice]):
        note(message)
    yield capture
    for message in capture.warnings:
        if message not in told:
            note(message)
