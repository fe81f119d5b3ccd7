"""A call's arguments as a flat list of fields, without those that differ between any two runs."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ckptscope.decoders import symbols
from ckptscope.decoders.call import DecodedCall, Payload
from ckptscope.decoders.masks import IDENTIFYING
from ckptscope.decoders.render import used_items
from ckptscope.nvheaders.table import Field, Table
from ckptscope.tracer.capture.records import Flag, Kind

# The headers declare many handles and addresses as plain numbers, so names must tell as well. The
# rest are what else differed between cycles on an H100 and an H200: descriptors, and counters.
_INCIDENTAL_TYPES = ("handle", "pointer")
_INCIDENTAL = re.compile(
    r"^h(?!Class)[A-Z]|(?i:handle|addr|uuid|token|timestamp)|^(base|owner|cid|pid|pChannelList)$"
    r"|[a-z](Base|Offset|Va|Fd|Pid)$|(^|_)fd$|^process[I_]"
)
_ASSUMED = (Flag.ASSUMED_ARG | Flag.ASSUMED_PARAMS).value
_INCIDENTAL_IN = {
    "NV_MEMORY_ALLOCATION_PARAMS": ("offset",),  # the physical address
    "NVOS32_PARAMETERS": ("total", "free"),
    "NVOS32_PARAMETERS.data.AllocSize": ("offset",),
    "NV2080_CTRL_GPU_GET_GID_INFO_PARAMS": ("data",),  # a UUID
    "RS_SHARE_POLICY": ("target",),  # a client's handle
    "NV_GR_ALLOCATION_PARAMETERS": ("size", "caps"),  # libcuda leaves them uninitialised
}

# For the argument, the parameters and each pointed run: its type, and its fields by their paths.
Fields = dict[str, tuple[str, dict[str, str]]]


def _is_incidental(owner: str, name: str) -> bool:
    named = _INCIDENTAL.search(name) or IDENTIFYING.search(name)
    return bool(named) or name in _INCIDENTAL_IN.get(owner, ())


def changed_fields(old: Fields, new: Fields) -> Iterator[tuple[str, str, str]]:
    """Yield the path and both values of each field that differs, in data that both recorded."""
    for part in (part for part in old if part in new):
        (old_type, ours), (new_type, theirs) = old[part], new[part]
        if old_type != new_type:
            yield part, old_type, new_type
            continue
        for path in ours | theirs:
            if ours.get(path) != theirs.get(path):
                yield path, ours.get(path, "0"), theirs.get(path, "0")


class Flattener:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._plans: dict[str, dict[str, tuple[str, symbols.Spell] | None]] = {}

    def _plan(self, owner: str, name: str) -> tuple[str, symbols.Spell] | None:
        """Return the field's type and how to spell it, or None to leave it out."""
        plans = self._plans.setdefault(owner, {})
        if name not in plans:
            layout = self._table.struct(owner)
            field: Field | None = layout.field(name) if layout else None
            kind = field.type if field else ""
            owner = layout.name if layout else ""
            incidental = kind in _INCIDENTAL_TYPES or _is_incidental(owner, name)
            spell = symbols.speller(self._table, owner, name, kind)
            plans[name] = None if incidental else (kind, spell)
        return plans[name]

    def _walk(
        self, path: str, kind: str, spell: symbols.Spell, value: Any
    ) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict):
            for name, inner in value.items():
                if not inner or not (plan := self._plan(kind, name)):
                    continue
                if type(inner) is int:  # nearly all are, and a generator for each would be slow
                    yield f"{path}.{name}", plan[1](inner)
                else:
                    yield from self._walk(f"{path}.{name}", *plan, inner)
        elif isinstance(value, list):
            for index, item in enumerate(value[: used_items(value)]):
                if item:
                    yield from self._walk(f"{path}[{index}]", kind, spell, item)
        elif value:
            yield path, spell(value) if isinstance(value, int) else json.dumps(value)

    def _payload(self, path: str, data: Payload, assumed: bool) -> tuple[str, dict[str, str]]:
        if data.type is None:  # bytes that were not decoded may hold anything, addresses too
            return "raw" if assumed else f"raw[{len(data.value)}]", {}
        value = None if data.type in _INCIDENTAL_TYPES else data.value
        return data.type, dict(self._walk(path, data.type, symbols.number, value))

    def fields(self, call: DecodedCall) -> Fields:
        """Return the fields that are not zero, by their paths, spelled as `show` spells them."""
        if call.record.kind in (Kind.COPY, Kind.STEP):  # how they were shared out is timing
            return {}
        payloads = {"args": call.args, "params": call.params} | {
            f"pointed.{name}": data
            for name, data in call.pointed.items()
            if not _is_incidental("", name)
        }
        assumed = bool(call.record.flags & _ASSUMED)
        return {path: self._payload(path, data, assumed) for path, data in payloads.items() if data}
