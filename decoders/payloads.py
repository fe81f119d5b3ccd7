"""Decode recorded bytes only when their size is the layout's. Otherwise say why not."""

from typing import NamedTuple

from ckptscope.decoders.call import DecodedCall, Payload
from ckptscope.decoders.values import Values
from ckptscope.tracer.capture.records import Record

# Decoded values take far more memory than their bytes. The largest struct is about 700 KB.
MAX_DECODED = 1 << 20


class Bytes(NamedTuple):
    what: str  # as a reason names it
    before: bytes
    after: bytes
    assumed: bool = False  # the length is a guess, and unrelated memory follows the data

    @classmethod
    def of(cls, record: Record, what: str, in_tag: int, assumed: int = 0) -> "Bytes":
        """Each OUT tag is one more than its IN tag."""
        before = record.parts.get(in_tag, b"")
        after = record.parts.get(in_tag + 1) or before
        return cls(what, before, after, bool(record.flags & assumed))


def raw(call: DecodedCall, data: Bytes, reason: str | None = None) -> Payload | None:
    if reason:
        call.undecoded.append(reason)
    changed = data.before and data.before != data.after and not data.assumed
    return Payload(None, data.after, data.before if changed else None) if data.after else None


def decoded(values: Values, call: DecodedCall, data: Bytes, types: list[str]) -> Payload | None:
    """By whichever of `types` has the size that was observed."""
    sizes = [values.table.sizeof(name) or 0 for name in types]
    for name, size in zip(types, sizes, strict=True):
        if len(data.after) == size or (data.assumed and len(data.after) > size):
            before, after = data.before[:size], data.after[:size]
            changed = before != after and len(before) == size
            old = values.read(name, before) if changed else None
            return Payload(name, values.read(name, after), old)
    if not data.after:
        return raw(call, data, f"{data.what}: not recorded")
    expected = " and ".join(f"{name} has {size}" for name, size in zip(types, sizes, strict=True))
    found = f"only {len(data.after)} bytes read" if data.assumed else f"{len(data.after)} bytes"
    return raw(call, data, f"{data.what}: {found}, but {expected} in {values.table.version}")


def decoded_array(values: Values, call: DecodedCall, data: Bytes, element: str) -> Payload | None:
    size, length = values.table.sizeof(element) or 1, len(data.after)
    if length % size:
        return raw(call, data, f"{data.what}: {length} bytes, not a whole number of {element}")
    if max(length, len(data.before)) > MAX_DECODED:
        return raw(call, data, f"{data.what}: longer than {MAX_DECODED >> 20} MiB")
    changed = data.before and data.before != data.after and len(data.before) % size == 0
    old = values.read_array(element, data.before) if changed else None
    return Payload(element, values.read_array(element, data.after), old)
