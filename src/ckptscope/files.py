"""Output files that appear whole or not at all, and never replace a file of another kind."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ckptscope.errors import Error

_MOST_LINKS = 40  # as in the kernel
_TEMPORARY = ".ckptscope-"


class FileKind(NamedTuple):
    """A kind of file, known by how it starts or, failing that, by the end of its name."""

    name: str
    starts: tuple[bytes, ...]
    suffixes: tuple[str, ...]


CAPTURE = FileKind("a capture", (b"CKPTSCOP",), (".ckpt",))
IMAGE = FileKind("a saved image", (b"CKPTIMAG",), (".img",))
PAGE = FileKind("a web page", (b"<!doctype html", b"<!DOCTYPE html"), (".html", ".htm"))
PLOT = FileKind("a picture", (b"\x89PNG", b"%PDF"), (".png", ".svg", ".pdf"))
JSON = FileKind("a JSON file", (b'{"',), (".json", ".jsonl", ".gz", ".xz"))
PARQUET = FileKind("a Parquet file", (b"PAR1",), (".parquet",))
CSV = FileKind("a CSV file", (), (".csv",))
_KINDS = (CAPTURE, IMAGE, PAGE, PLOT, JSON, PARQUET)


def _our_descriptor(path: Path) -> int | None:
    """Return the descriptor of ours that a name such as /dev/stdout stands for."""
    ours = re.compile(rf"/proc/{os.getpid()}(?:/task/\d+)?/fd/(\d+)")
    for _ in range(_MOST_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if found := ours.fullmatch(str(path)):
            return int(found[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """Return whether the path is written through, as a pipe or /dev/stdout is, not replaced."""
    return path.exists() and (not path.is_file() or _our_descriptor(path) is not None)


def _other_kind(path: Path, kind: FileKind) -> str | None:
    """Say what the file is, if it exists and is not of that kind. An empty file is of any."""
    start = b"?"
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except FileNotFoundError:
        return None
    except OSError:
        pass
    if not start or start.lstrip().startswith(kind.starts):
        return None
    for other in _KINDS:
        if start.startswith(other.starts):
            return f"it is {other.name}, not {kind.name}"
    return None if path.suffix.lower() in kind.suffixes else f"it exists and is not {kind.name}"


def check_output(path: Path, *inputs: Path, kind: FileKind | None = None) -> None:
    """Refuse, before any work is done, an output that cannot be written or must not be.

    That is one of the `inputs`, or an existing file that is not of the `kind` to be written.
    """
    folder = Path(os.path.realpath(path)).parent
    if path.is_dir():
        problem = "it is a folder. Give a file name"
    elif path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        problem = "it is also the input. Choose another name"
    elif is_stream(path):
        return
    elif not folder.is_dir():
        problem = f"there is no folder {folder}. Create it, or choose another place"
    elif not os.access(folder, os.W_OK | os.X_OK):
        problem = f"you may not write in {folder}. Choose another place"
    elif kind and (other := _other_kind(path, kind)):
        problem = f"{other}. Choose another name, or remove it first"
    else:
        return
    raise Error(f"Cannot write {path}: {problem}.")


@contextmanager
def _new_file(target: Path) -> Iterator[BinaryIO]:
    """The file has no name until it is whole, so not even SIGKILL leaves anything behind."""
    name = None
    try:
        fd = os.open(target.parent, os.O_TMPFILE | os.O_RDWR, 0o600)
    except OSError:  # a file system that has no unnamed files
        fd, name = tempfile.mkstemp(dir=target.parent, prefix=_TEMPORARY)
    try:
        with open(fd, "wb", closefd=False) as file:
            yield file
        if name is None:  # a link cannot replace a file, so the file gets two names in turn
            name = str(target.with_name(_TEMPORARY + os.urandom(8).hex()))
            # Only with a folder's descriptor does Python ask the kernel to follow the link.
            os.link(f"/proc/self/fd/{fd}", name, src_dir_fd=fd)
        os.replace(name, target)
    finally:
        os.close(fd)
        if name:
            with suppress(FileNotFoundError):
                os.unlink(name)


@contextmanager
def replacing(path: Path, kind: FileKind | None = None) -> Iterator[BinaryIO]:
    """Give a file, private to its owner, that takes the place of `path` if the block succeeds."""
    check_output(path, kind=kind)
    if not is_stream(path):
        with _new_file(Path(os.path.realpath(path))) as file:
            yield file
        return
    # Renaming over /dev/null or a pipe would destroy it, and opening /dev/stdout anew would erase
    # a log that the shell has opened for appending.
    fd = _our_descriptor(path)
    with open(path if fd is None else os.dup(fd), "wb") as stream:
        yield stream
