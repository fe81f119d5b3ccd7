"""Numbers as people read them: named flags, classes, controls, statuses and enums."""

from collections.abc import Callable, Iterable
from functools import partial

from ckptscope.decoders.ioctls import status_name
from ckptscope.decoders.names import Space, name_of
from ckptscope.nvheaders.known import FLAG_FIELDS
from ckptscope.nvheaders.table import FlagField, Table

Spell = Callable[[int], str]

# Linux's values, which are the same on x86-64 and aarch64.
_PROT = {"READ": 0, "WRITE": 1, "EXEC": 2}
_MAP = {"SHARED": 0, "PRIVATE": 1, "FIXED": 4, "ANONYMOUS": 5, "NORESERVE": 14, "POPULATE": 15}
_MAP |= {"STACK": 17, "HUGETLB": 18, "FIXED_NOREPLACE": 20}
_MMAP_FLAGS = {
    "prot": [FlagField(f"PROT_{name}", shift, 1, None) for name, shift in _PROT.items()],
    "flags": [FlagField(f"MAP_{name}", shift, 1, None) for name, shift in _MAP.items()],
}


def flag_names(fields: Iterable[FlagField], value: int) -> str:
    """The fields that are not zero. Bits that no field covers stay in hex."""
    found, left = [], value
    for field in fields:
        mask = (1 << field.width) - 1
        if part := value >> field.shift & mask:
            left &= ~(mask << field.shift)
            if field.values is None:
                found.append(field.name)
            elif name := field.values.get(str(part)):
                found.append(f"{field.name}_{name}")
            else:
                found.append(f"{field.name}({part})")
    return "|".join([*found, hex(left)] if left else found) or "0"


def number(value: int) -> str:
    return str(value) if value < 0x10000 else hex(value)


def address(value: int) -> str:
    return hex(value) if value else "0"


def is_identity(struct: str, field: str) -> bool:
    """Whether the field says which control or class this is, so that even 0 has a name."""
    return field == "hClass" or (struct, field) == ("NVOS54_PARAMETERS", "cmd")


def speller(table: Table, struct: str, field: str, type_name: str) -> Spell:
    """`struct` is empty for the arguments of calls other than ioctl."""
    if is_identity(struct, field):
        return partial(name_of, table, Space.CLASS if field == "hClass" else Space.CONTROL)
    if family := table.flags.get(FLAG_FIELDS.get(struct, {}).get(field, "")):
        return partial(flag_names, family)
    if not struct and field in _MMAP_FLAGS:
        return partial(flag_names, _MMAP_FLAGS[field])
    if not struct and field in ("length", "moved", "zeros"):
        return str
    if (struct, field) == ("NVOS32_PARAMETERS", "function"):
        functions = table.heap_functions
        return lambda value: functions[value].name if value in functions else number(value)
    if type_name == "status" or (struct.startswith("NVOS") and field == "status"):
        return partial(status_name, table)
    if enum := table.enums.get(type_name):
        return lambda value: enum.get(str(value)) or number(value)
    return address if type_name in ("handle", "pointer") else number
