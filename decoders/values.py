"""Bytes to plain values by a table's layouts: numbers, text, lists and dicts.

Values that are all zero are shared between results, so treat every result as read-only.
"""

import math
import re
import struct
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ckptscope.nvheaders.known import UNIONS
from ckptscope.nvheaders.table import SCALARS, Field, Struct, Table

Read = Callable[[bytes], Any]
Refine = Callable[[dict[str, Any]], None]

# The headers declare much text as NvU8 or NvU16, so only a field's name tells.
_TEXT_FIELD = re.compile("name|string|version|ascii|unicode|uuid", re.IGNORECASE)


def uuid_text(data: bytes) -> str:
    return str(uuid.UUID(bytes=data))


def _chars(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("utf-8", "backslashreplace")


def _text_or_numbers(numbers: list[int]) -> str | list[int]:
    """Text only if nothing is lost by it: printable ASCII, and then zeros."""
    end = numbers.index(0) if 0 in numbers else len(numbers)
    if any(numbers[end:]) or not all(32 <= code < 127 for code in numbers[:end]):
        return numbers
    return bytes(numbers[:end]).decode()


def _float(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)  # JSON has no NaN


def _arm_chooser(selector: str, union: str, arms: Mapping[int, str | None]) -> Refine:
    def choose(value: dict[str, Any]) -> None:
        arm = arms.get(value.get(selector, -1))
        if isinstance(value.get(union), dict) and arm in value[union]:
            value[union] = {arm: value[union][arm]}

    return choose


def _gpu_id(value: dict[str, Any]) -> None:
    if isinstance(data := value.get("data"), list):
        binary = value.get("flags", 0) & 2  # NV2080_GPU_CMD_GPU_GET_GID_FLAGS_FORMAT
        if binary and value.get("length") == 16:
            value["data"] = uuid_text(bytes(data[:16]))
        elif not binary:
            value["data"] = _text_or_numbers(data)


class Values:
    def __init__(self, table: Table) -> None:
        self.table = table
        self._readers: dict[str, Read] = {}
        # Structs in which one field says how to read another.
        self._refiners = {name: _arm_chooser(*union) for name, union in UNIONS.items()}
        heap_arms = {number: entry.type for number, entry in table.heap_functions.items()}
        self._refiners["NVOS32_PARAMETERS"] = _arm_chooser("function", "data", heap_arms)
        self._refiners["NV2080_CTRL_GPU_GET_GID_INFO_PARAMS"] = _gpu_id

    def read(self, type_name: str, data: bytes) -> Any:
        """`data` must be exactly as long as the type."""
        return self._reader(type_name)(data)

    def read_array(self, type_name: str, data: bytes) -> Any:
        """`data` must be a whole number of elements."""
        count = len(data) // (self.table.sizeof(type_name) or 1)
        return self._array(type_name, [count], "")(data)

    def _reader(self, type_name: str) -> Read:
        if type_name not in self._readers:
            layout = self.table.struct(type_name)
            self._readers[type_name] = self._struct(layout) if layout else self._scalar(type_name)
        return self._readers[type_name]

    def _code(self, type_name: str) -> str | None:
        return "I" if type_name in self.table.enums else SCALARS.get(type_name)

    def _scalar(self, type_name: str) -> Read:
        if not (code := self._code(type_name)):
            return list  # a type that `struct` has no code for stays as its bytes
        unpack = struct.Struct(f"<{code}").unpack
        if code in "fd":
            return lambda data: _float(unpack(data)[0])
        return lambda data: unpack(data)[0]

    def _array(self, type_name: str, dims: Sequence[int], name: str) -> Read:
        count, code = dims[0], self._code(type_name)
        if len(dims) == 1 and code and code not in "fd":
            if type_name == "char":
                return _chars
            if type_name == "u8" and count == 16 and "uuid" in name.lower():
                return uuid_text
            unpack = struct.Struct(f"<{count}{code}").unpack
            if type_name in ("u8", "u16") and _TEXT_FIELD.search(name):
                return lambda data: _text_or_numbers(list(unpack(data)))
            return lambda data: list(unpack(data))
        element = self._array(type_name, dims[1:], name) if dims[1:] else self._reader(type_name)
        step = (self.table.sizeof(type_name) or 0) * math.prod(dims[1:])

        def read(data: bytes) -> list[Any]:
            used = -(-len(data.rstrip(b"\0")) // step) if step else 0
            items = [element(data[i * step : (i + 1) * step]) for i in range(used)]
            return items + [element(bytes(step))] * (count - used) if used < count else items

        return read

    def _field(self, field: Field) -> Read:
        if field.bits:
            shift, width = field.bits
            sign = 1 << width - 1 if field.type in ("i8", "i16", "i32", "i64") else 0
            mask = (1 << width) - 1
            return lambda data: (int.from_bytes(data, "little") >> shift & mask ^ sign) - sign
        if field.dims:
            return self._array(field.type, field.dims, field.name)
        return self._reader(field.type)

    def _struct(self, layout: Struct) -> Read:
        fields = [(f.name, f.offset, f.offset + f.size, self._field(f)) for f in layout.fields]
        refine = self._refiners.get(layout.name)

        def read(data: bytes) -> dict[str, Any]:
            value = {name: field(data[start:end]) for name, start, end, field in fields}
            if refine:
                refine(value)
            return value

        zeros = bytes(layout.size)  # most elements of most arrays
        blank = read(zeros)
        return lambda data: blank if data == zeros else read(data)


def changes(before: Any, after: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The path and the earlier value of everything that differs."""
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict) and before.keys() == after.keys():
        for name, value in after.items():
            yield from changes(before[name], value, f"{path}.{name}")
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, (old, new) in enumerate(zip(before, after, strict=True)):
            if old != new:
                yield from changes(old, new, f"{path}[{index}]")
    else:
        yield path, before
