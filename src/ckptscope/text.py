"""Sizes, times, folders and untrusted text, as people read and type them."""

import os

from ckptscope.errors import UsageError

MIB = 1 << 20
GIB = 1 << 30
_BINARY = {"K": 1 << 10, "M": MIB, "G": GIB, "T": 1 << 40}
_UNITS = {
    "": 1,
    "B": 1,
    **_BINARY,
    **{prefix + ending: scale for prefix, scale in _BINARY.items() for ending in ("I", "IB")},
    **{f"{prefix}B": 1000**power for power, prefix in enumerate(_BINARY, 1)},
}


def _bytes_in(spelled: str) -> int:
    """Whole numbers only, so that the shim's `parse_size` comes to the same byte."""
    number = spelled.rstrip("KMGTIB")
    whole, _, fraction = number.rstrip().partition(".")
    if not (whole + fraction).isdecimal():
        raise ValueError
    scaled: int = int(whole + fraction) * _UNITS[spelled[len(number) :]]
    return scaled // int(10 ** len(fraction))


def parse_size(text: str) -> int:
    """Return the bytes in `8GiB`, `8Gi`, `512 M` or `1.5GB`. Only `GB` and its like are decimal."""
    try:
        size = _bytes_in(text.strip().upper())
    except (ValueError, KeyError):
        size = 0
    if not 0 < size < 1 << 63:
        raise UsageError(f"{text!r} is not a size. Write one such as 512MiB or 8GiB.")
    return size


def folder_name(given: object) -> str:
    """Return a folder's path as text. An empty one, as from an unset variable, is refused."""
    name = os.fsdecode(given) if isinstance(given, str | bytes | os.PathLike) else ""
    if not name or "\0" in name:
        raise UsageError(f"{given!r} is not the name of a folder. Give its path.")
    return name


def size(count: float) -> str:
    for prefix, scale in reversed(_BINARY.items()):
        if count >= scale:
            return f"{count / scale:.1f} {prefix}iB"
    return f"{count:.0f} B"


def rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s / GIB:.1f} GiB/s"


def duration(ns: float) -> str:
    if ns >= 1e9:
        return f"{ns / 1e9:.2f} s"
    if ns >= 1e6:
        return f"{ns / 1e6:.1f} ms"
    return f"{ns / 1e3:.1f} µs" if ns else "0"


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
