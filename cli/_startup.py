"""Spare a short command the work that Python does for a long-lived program."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def quick_imports() -> Iterator[None]:
    """What is imported in the block, or was before, lives to the end and is never examined.

    That saves a tenth of a short command's time, most of it when Python exits.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def exit_at_once() -> None:
    """End a command that has succeeded and has nothing open, without taking Python apart."""
    with suppress(OSError):
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(0)
