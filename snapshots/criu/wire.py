"""CRIU's image files: two magic words, and then protocol buffer messages behind their lengths.

Fields go by their numbers in CRIU's `images/*.proto`. Those that we do not change pass through.
"""

from collections.abc import Iterable
from pathlib import Path

from ckptscope.checkpoint.errors import Damaged
from ckptscope.store import formats

HEAD_BYTES = 8
_VARINT, _COUNTED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def _varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number, and where it ends."""
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise ValueError("a number is cut short")


class Message:
    """A message's fields. One that is absent reads as zero or as empty."""

    def __init__(self, data: bytes = b"") -> None:
        self._fields: list[tuple[int, int | bytes]] = []  # a tag and a value
        at = 0
        while at < len(data):
            value: int | bytes
            tag, at = _read_varint(data, at)
            if tag & 7 == _VARINT:
                value, at = _read_varint(data, at)
            elif tag & 7 == _COUNTED or tag & 7 in _FIXED_WIDTHS:
                width = _FIXED_WIDTHS.get(tag & 7)
                length, at = (width, at) if width else _read_varint(data, at)
                value, at = data[at : at + length], at + length
            else:
                raise ValueError("a field is of an unknown kind")
            self._fields.append((tag, value))
        if at != len(data):
            raise ValueError("a field is cut short")

    def __bytes__(self) -> bytes:
        out = bytearray()
        for tag, value in self._fields:
            out += _varint(tag)
            if isinstance(value, int):
                out += _varint(value)
            else:
                out += _varint(len(value)) + value if tag & 7 == _COUNTED else value
        return bytes(out)

    def numbers(self, field: int) -> list[int]:
        return [v for tag, v in self._fields if tag >> 3 == field and isinstance(v, int)]

    def number(self, field: int) -> int:
        return next(iter(self.numbers(field)), 0)

    def data(self, field: int) -> bytes:
        values = (v for tag, v in self._fields if tag >> 3 == field and isinstance(v, bytes))
        return next(values, b"")

    def inner(self, field: int) -> "Message":
        return next(iter(self.inners(field)), None) or Message()

    def inners(self, field: int) -> "list[Message]":
        values = (v for tag, v in self._fields if tag >> 3 == field and isinstance(v, bytes))
        try:
            return [*map(Message, values)]
        except ValueError as error:
            raise Damaged(f"CRIU's images are not those of CRIU 4: {error}.") from None

    def changed(self, values: "dict[int, int | bytes | Message | None]") -> "Message":
        """Return a copy with these values, and without the fields that are given as None."""
        copy = Message()
        copy._fields = [(tag, value) for tag, value in self._fields if tag >> 3 not in values]
        for field, value in values.items():
            if isinstance(value, int):
                copy._fields.append((field << 3 | _VARINT, value))
            elif value is not None:
                copy._fields.append((field << 3 | _COUNTED, bytes(value)))
        return copy


class CriuImage:
    """The messages of one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with formats.open_stored(path) as file:
            data = file.read()
        self._head, at = data[:HEAD_BYTES], HEAD_BYTES
        self.messages: list[Message] = []
        try:
            while at < len(data):
                start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4], "little")
                self.messages.append(Message(data[start:at]))
            if at != len(data):
                raise ValueError("it is cut short")
        except ValueError as error:
            raise formats.damage(path, f"is not an image of CRIU 4: {error}") from None

    def write(self, messages: Iterable[Message], path: Path | None = None) -> None:
        """Write a file of the same kind, by default over this one."""
        bodies = (len(body).to_bytes(4, "little") + body for body in map(bytes, messages))
        (path or self.path).write_bytes(self._head + b"".join(bodies))
