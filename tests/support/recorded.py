"""Record a few lines of Python, which may use everything in support/ioctls.py."""

import sys
from pathlib import Path

from ckptscope.analysis.calls import calls
from ckptscope.tracer.capture.reader import CaptureFile

_FIRST = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from ioctls import *\n"
MARK = "control(0x5747)"  # `after_mark` gives the calls that follow this one


def program(code):
    return [sys.executable, "-B", "-S", "-c", _FIRST + code]


def record(world, code, *options, **keywords):
    """The capture, and what was printed."""
    path = world.folder / "test.ckpt"
    done = world.ckptscope("trace", "-o", path, *options, "--", *program(code), **keywords)
    return CaptureFile(path), done


def after_mark(world, code, *options, **keywords):
    """The decoded calls that `code` makes."""
    capture, _ = record(world, f"{MARK}\n{code}", *options, **keywords)
    found = list(calls(capture))
    return found[[call.record.head()[2] for call in found].index(0x5747) + 1 :]
