"""Data to stdout; progress and errors to stderr."""

import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ckptscope.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Stdout(io.FileIO):
    """Drops what nobody reads, so that a command still writes its files and gives its status."""

    stops_command = False
    is_used = False
    failure: OSError | None = None  # it is reported once, and not again when Python exits

    def write(self, data: "ReadableBuffer", /) -> int:
        _Stdout.is_used = True
        if self.failure:
            return memoryview(data).nbytes
        try:
            return super().write(data)
        except BrokenPipeError:
            if self.stops_command:
                raise
            return memoryview(data).nbytes
        except OSError as error:
            _Stdout.failure, error.filename = error, "stdout"
            raise


def flush() -> None:
    """Raise if stdout could not be written, also if somebody has swallowed that error since."""
    sys.stdout.flush()
    if _Stdout.failure:
        raise _Stdout.failure


def has_printed() -> bool:
    """Return whether the command has put anything on stdout."""
    sys.stdout.flush()
    return _Stdout.is_used


def prepare_streams() -> None:
    """Either may have been closed before we started, and stdout's reader may leave early."""
    _Stdout.is_used, _Stdout.failure = False, None
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if not isinstance(old := sys.stdout, io.TextIOWrapper):
        return
    if old is sys.__stdout__:
        old.flush()
        sys.stdout = old = io.TextIOWrapper(
            io.BufferedWriter(_Stdout(old.fileno(), "w", closefd=False)),
            old.encoding,
            line_buffering=old.line_buffering or old.write_through,
        )
    old.reconfigure(errors="backslashreplace")


@contextmanager
def until_unread() -> Iterator[None]:
    """For a long listing: raises BrokenPipeError once its reader has left."""
    _Stdout.stops_command = True
    try:
        yield
    finally:
        _Stdout.stops_command = False


def note(message: str) -> None:
    """Never fails: a closed terminal must not stop us from restoring a process."""
    with suppress(OSError):
        print("\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    import json

    _Stdout.is_used = True
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """Aligned columns, never wrapped or cut: the first `left` are text, the rest numbers."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        print("  ".join(cells).rstrip())
