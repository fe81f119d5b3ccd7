"""The lines of a text file, however it was compressed and saved."""

import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ckptscope.errors import Error
from ckptscope.tracer.capture import frames

MAX_LINE = 32 << 20
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def _text(path: Path, stack: ExitStack) -> io.TextIOWrapper:
    try:
        file: Any = stack.enter_context(path.open("rb"))
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the name.") from None
    start = file.peek(8)
    if start.startswith(frames.MAGIC):
        raise Error(f"{path} is already a capture. Open it with `ckptscope show` or `hist`.")
    if start.startswith(b"\x1f\x8b"):
        file = stack.enter_context(gzip.GzipFile(fileobj=file))
    elif start.startswith(b"\xfd7zXZ\0"):
        file = stack.enter_context(lzma.LZMAFile(file))  # noqa: SIM115
    if file.peek(2).startswith(_UTF16):
        return io.TextIOWrapper(file, "utf-16")
    return io.TextIOWrapper(file, "utf-8", "surrogateescape")  # a path may hold any bytes


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, less the blank ones, from a plain, gzip or xz file."""
    number = 1
    with ExitStack() as stack:
        try:
            text = stack.enter_context(_text(path, stack))
            while line := text.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE:
                    raise Error(
                        f"Cannot import {path}: line {number} is longer than {MAX_LINE >> 20} "
                        "MiB. Put one record on each line."
                    )
                if line := line.strip().lstrip("\ufeff"):  # joined files have a mark each
                    yield number, line
                number += 1
        except (EOFError, OSError, lzma.LZMAError, zlib.error, UnicodeError) as error:
            raise Error(
                f"Cannot import {path}: it is damaged or cut short near line {number} ({error}). "
                "Copy it again."
            ) from None
