"""Typed values, as people write them and as a GPU stores them: little-endian."""

import math
import struct
from collections.abc import Sequence

from ckptscope.errors import UsageError

_FORMATS = {
    **{"i8": "b", "u8": "B", "i16": "h", "u16": "H", "i32": "i", "u32": "I"},
    **{"i64": "q", "u64": "Q", "f16": "e", "bf16": "H", "f32": "f", "f64": "d"},
}
TYPES = (*_FORMATS, "hex")
Value = int | float | str


def size_of(kind: str) -> int:
    return 1 if kind == "hex" else struct.calcsize("<" + _FORMATS[kind])


def _to_bf16(value: float) -> int:
    """The upper half of an f32, rounded to the nearest even."""
    bits: int = struct.unpack("<I", struct.pack("<f", value))[0]
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    if math.isfinite(value) and rounded & 0x7F80 == 0x7F80:
        raise OverflowError
    return rounded


def _pack_one(kind: str, text: str) -> bytes:
    try:
        if kind == "hex":
            return bytes.fromhex(text.removeprefix("0x"))
        number = int(text, 0) if kind[0] in "iu" else float(text)
        return struct.pack("<" + _FORMATS[kind], _to_bf16(number) if kind == "bf16" else number)
    except (ValueError, OverflowError, struct.error):
        wanted = "pairs of hex digits" if kind == "hex" else f"a value that fits in {kind}"
        raise UsageError(
            f"{text!r} is not {wanted}. Check it, or give another type.", options=["type"]
        ) from None


def pack(kind: str, texts: Sequence[str]) -> bytes:
    if not (data := b"".join(_pack_one(kind, text) for text in texts)):
        raise UsageError("the value is empty")
    return data


def unpack(kind: str, data: bytes) -> list[Value]:
    """Bytes, infinities and NaN come as text, since JSON has no numbers for them."""
    if kind == "hex":
        return [data.hex()]
    values = [value for (value,) in struct.iter_unpack("<" + _FORMATS[kind], data)]
    if kind == "bf16":
        values = [struct.unpack("<f", struct.pack("<I", value << 16))[0] for value in values]
    return [value if math.isfinite(value) else str(value) for value in values]
