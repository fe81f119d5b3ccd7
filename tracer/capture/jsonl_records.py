"""One record as a JSON object, and back."""

from typing import Any

from ckptscope.tracer.capture.records import Kind, Record, Tag


class BadRecord(Exception):
    """The message completes "line N ..."."""


MAX_PATH = 4096
_MAX_PARTS = 1024
_TIME, _U32, _U64 = (0, 1 << 62), (0, 1 << 32), (0, 1 << 64)
_I32, _ANY64 = (-1 << 31, 1 << 31), (-1 << 63, 1 << 64)

# Key to the record's field and its range. C programs print some of these signed, some unsigned.
_NUMBERS = {
    "start_ns": ("start_ns", _TIME),
    "end_ns": ("end_ns", _TIME),
    "pid": ("pid", _U32),
    "tid": ("tid", _U32),
    "call_flags": ("flags", (0, 1 << 16)),
    "ret": ("ret", _ANY64),
    "errno": ("errno", _I32),
    "fd": ("fd", _I32),
    "request": ("request", (-1 << 31, 1 << 32)),
    "addr": ("addr", _U64),
    "length": ("length", _U64),
    "offset": ("offset", _ANY64),
    "prot": ("prot", _U32),
    "flags": ("map_flags", _U32),
}
_BYTES: dict[str, int] = {tag.name.lower(): tag.value for tag in Tag if tag <= Tag.DATA}
_BYTE_KEYS = {tag: key for key, tag in _BYTES.items()}
_POINTED: dict[str, int] = {"pointed_in": Tag.POINTED_IN, "pointed_out": Tag.POINTED_OUT}
_POINTED_KEYS = {tag: key for key, tag in _POINTED.items()}
_PHASE_KEYS = {"name": "path", "result": "ret", "state": "request"}

# The keys that are always written. Any other is written where it is not the default.
_PIPE = "tid fd path ret data"
_USUAL = {
    "ioctl": "tid fd path request ret errno arg_in arg_out params_in params_out",
    "mmap": "tid addr length prot flags fd path offset ret",
    "munmap": "tid addr length ret",
    "read": _PIPE,
    "write": _PIPE,
    "copy": "tid addr length offset ret",
    "phase": "path ret request",
    "step": "tid request addr length offset ret",
    "unknown": "tid",
}
_ALWAYS = {call: ["start_ns", "end_ns", *keys.split()] for call, keys in _USUAL.items()}
_REQUIRED = {
    "ioctl": ("path", "request"),
    "mmap": ("length", "ret"),
    "munmap": ("addr", "length"),
    "read": ("ret", "data"),
    "write": ("ret", "data"),
    "copy": ("length",),
    "phase": ("name",),
    "step": ("request",),
    "unknown": ("kind",),
}
_KINDS = {kind.name.lower(): kind.value for kind in Kind}
_CALLS = {kind: call for call, kind in _KINDS.items()}
_BLANK = Record(0)


def call_name(kind: int) -> str:
    return _CALLS.get(kind, "unknown")


def _shown(value: object) -> str:
    return f"{value!r:.40}"


def _number(key: str, value: object, limits: tuple[int, int]) -> int:
    if type(value) is not int or not limits[0] <= value < limits[1]:
        raise BadRecord(
            f'has {_shown(value)} for "{key}", which takes a whole number '
            f"from {limits[0]} to {limits[1] - 1}"
        )
    return value


def _bytes(key: str, value: Any) -> bytes:
    try:
        return bytes.fromhex(value)
    except (ValueError, TypeError):
        raise BadRecord(f'has {_shown(value)} for "{key}", which takes bytes in hex') from None


def _numbered_parts(key: str, value: object) -> dict[int, bytes]:
    if not isinstance(value, dict) or len(value) > _MAX_PARTS:
        raise BadRecord(f'needs an object of at most {_MAX_PARTS} entries for "{key}"')
    parts = {}
    for digits, data in value.items():
        number = int(digits) if digits.isdecimal() and len(digits) <= 10 else digits
        if key in _POINTED:
            tag = _POINTED[key] | _number(key, number, (0, 1 << 24)) << 8
        else:
            tag = _number(key, number, (1, 1 << 32))
        parts[tag] = _bytes(key, data)
    return parts


def to_record(line: dict[str, Any], ignored: set[str]) -> Record:
    """Keys that mean nothing here are added to `ignored`."""
    call = line.get("call")
    if not isinstance(call, str) or call not in _REQUIRED:
        found = f'{_shown(call)} for "call"' if "call" in line else 'no "call"'
        raise BadRecord(f"has {found}; it must be one of header, {', '.join(_KINDS)}")
    for key in ("start_ns", "end_ns", *_REQUIRED[call]):
        if key not in line:
            raise BadRecord(f'has no "{key}", which every {call} needs')
    record = Record(_KINDS.get(call) or _number("kind", line["kind"], (0, 1 << 16)))
    for spelled, value in line.items():
        key = _PHASE_KEYS.get(spelled, spelled) if call == "phase" else spelled
        if key == "request" and type(value) is int and value >> 31 == (1 << 33) - 1:
            value &= 0xFFFFFFFF  # an int that was widened to 64 bits
        if key in _NUMBERS:
            field, limits = _NUMBERS[key]
            setattr(record, field, _number(spelled, value, limits))
        elif key in _BYTES:
            if value is not None and (data := _bytes(key, value)):
                record.parts[_BYTES[key]] = data
        elif key == "path":
            if not isinstance(value, str) or len(value) > MAX_PATH:
                raise BadRecord(f'needs text of at most {MAX_PATH} characters for "{spelled}"')
            record.path = value
        elif key in _POINTED or key == "parts":
            record.parts.update(_numbered_parts(key, value))
        elif key != "call" and (key, call) != ("kind", "unknown") and len(ignored) < 16:
            ignored.add(key[:40])
    if call == "phase" and not record.path:
        raise BadRecord('has an empty "name"')
    if record.end_ns < record.start_ns:
        raise BadRecord('has an "end_ns" before its "start_ns"')
    record.request &= 0xFFFFFFFF
    record.offset &= (1 << 64) - 1
    record.ret -= (record.ret >= 1 << 63) << 64
    return record


def from_record(record: Record) -> dict[str, Any]:
    call = call_name(record.kind)
    line: dict[str, Any] = {"call": call, **dict.fromkeys(_ALWAYS[call], "")}
    if call == "unknown":
        line["kind"] = record.kind
    if record.path:
        line["path"] = record.path
    for key, (field, _) in _NUMBERS.items():
        value = getattr(record, field)
        if key in line or value != getattr(_BLANK, field):
            line[key] = value
    for tag, data in record.parts.items():
        if tag in _BYTE_KEYS and data:
            line[_BYTE_KEYS[tag]] = data.hex()
        elif tag & 0xFF in _POINTED_KEYS:
            line.setdefault(_POINTED_KEYS[tag & 0xFF], {})[str(tag >> 8)] = data.hex()
        else:
            line.setdefault("parts", {})[str(tag)] = data.hex()
    if call == "phase":
        line |= {spelled: line.pop(key) for spelled, key in _PHASE_KEYS.items()}
    return line
