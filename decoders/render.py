"""One decoded call as one line, in the manner of strace.

`a=1=>2` is a field that the call changed, and `a=>2` one that was zero before it.
"""

import errno
import json
from typing import Any

from ckptscope import text
from ckptscope.decoders import symbols
from ckptscope.decoders.call import DecodedCall, Payload
from ckptscope.nvheaders.table import Table
from ckptscope.tracer.capture.records import Flag, Kind

_ITEMS, _RAW_BYTES = 8, 32  # shown unless verbose
_BOLD, _DIM, _RED, _YELLOW, _CYAN = 1, 2, 31, 33, 36
_NIL_UUID = "00000000-0000-0000-0000-000000000000"
_SIZED = (Kind.COPY, Kind.STEP)  # their result is their length
_ROUTINE_MARKS = ("assumed_arg", "assumed_params", "unfinished", "unreadable")


def _blank(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_blank, value.values()))
    if isinstance(value, list):
        return used_items(value) == 0
    return not value or value == _NIL_UUID


def used_items(items: list[Any]) -> int:
    """How many items come before the zeros at the end."""
    end = len(items)
    if end and _blank(zero := items[-1]):
        while end and (items[end - 1] is zero or _blank(items[end - 1])):
            end -= 1
    return end


def trimmed(value: Any) -> Any:
    """`value` without the zeros at the ends of its arrays."""
    if isinstance(value, dict):
        return {name: trimmed(inner) for name, inner in value.items()}
    return (
        [trimmed(item) for item in value[: used_items(value)]] if isinstance(value, list) else value
    )


def _unnamed(assigned: str) -> str:
    return assigned if assigned.startswith("=>") else assigned.removeprefix("=")


class Formatter:
    """Unless `verbose`, fields that are zero are left out and long arrays are cut."""

    def __init__(self, table: Table, *, colour: bool = False, verbose: bool = False) -> None:
        self._table, self._colour, self._verbose = table, colour, verbose
        self._fields: dict[tuple[str, str], tuple[str, symbols.Spell]] = {}
        self._origin_ns: int | None = None

    def start_at(self, origin_ns: int) -> None:
        """Times count from here; by default, from the first line."""
        self._origin_ns = origin_ns

    def line(self, call: DecodedCall) -> str:
        """Safe for a terminal, whatever the capture holds."""
        record = call.record
        if self._origin_ns is None:
            self._origin_ns = record.start_ns
        when = f"{(record.start_ns - self._origin_ns) / 1e9:10.6f} {record.tid:>7}"
        items = [f"{record.fd}<{text.printable(record.path)}>"] if record.fd >= 0 else []
        if call.args:
            items.append(_unnamed(self._payload(call.args)))
        if call.params:
            items.append(f"params{self._payload(call.params)}")
        items += [f"*{name}{self._payload(data)}" for name, data in call.pointed.items()]
        name = f"phase {call.name}" if record.kind == Kind.PHASE else call.escape or call.name
        marks = [mark for mark in call.marks if self._verbose or mark not in _ROUTINE_MARKS]
        words = [
            self._paint(_DIM, when),
            self._paint(_CYAN, text.printable(call.phase).ljust(10)),
            f"{self._paint(_BOLD, text.printable(name))}({', '.join(items)})",
            "=",
            self._paint(_RED, self._result(call)) if call.failed else self._result(call),
            self._paint(_DIM, f"<{text.duration(record.end_ns - record.start_ns)}>"),
            *(f"[{mark}]" for mark in marks),
            *(self._paint(_YELLOW, f"[undecoded: {reason}]") for reason in call.undecoded),
        ]
        return " ".join(words)

    def _paint(self, code: int, words: str) -> str:
        return f"\x1b[{code}m{words}\x1b[0m" if self._colour else words

    @staticmethod
    def _result(call: DecodedCall) -> str:
        record = call.record
        if record.flags & Flag.UNFINISHED.value:
            return "? (unfinished)"
        if record.ret < 0 and record.errno:
            return f"{record.ret} {errno.errorcode.get(record.errno, f'errno {record.errno}')}"
        if record.kind == Kind.MMAP and record.ret >= 0:
            return hex(record.ret)
        return call.status or str(
            record.length if record.kind in _SIZED and record.ret >= 0 else record.ret
        )

    def _payload(self, data: Payload) -> str:
        type_name = data.type or ""
        spell = symbols.speller(self._table, "", "", type_name)
        return self._assigned(type_name, spell, data.value, data.before)

    def _assigned(self, type_name: str, spell: symbols.Spell, value: Any, before: Any) -> str:
        """What follows a field's name."""
        if before is None or before == value:
            return f"={self._value(type_name, spell, value, None)}"
        arrow = self._paint(_YELLOW, "=>")
        if isinstance(value, dict) and isinstance(before, dict):
            return f"={self._value(type_name, spell, value, before)}"
        after = self._value(type_name, spell, value, None)
        if _blank(before) or (isinstance(before, bytes) and not any(before)):
            return f"{arrow}{after}"
        if isinstance(value, list) and isinstance(before, list) and len(value) == len(before):
            return f"={self._array(type_name, spell, value, before)}"
        return f"={self._value(type_name, spell, before, None)}{arrow}{after}"

    def _value(self, type_name: str, spell: symbols.Spell, value: Any, before: Any) -> str:
        if isinstance(value, int):
            return spell(value)
        if isinstance(value, dict):
            return self._struct(type_name, value, before or {})
        if isinstance(value, list):
            return self._array(type_name, spell, value, value)
        if isinstance(value, bytes):
            cut = not self._verbose and len(value) > _RAW_BYTES
            return f"raw[{len(value)}]:{value[:_RAW_BYTES].hex() + '...' if cut else value.hex()}"
        return json.dumps(value)  # ASCII, with every control character escaped

    def _array(self, type_name: str, spell: symbols.Spell, value: list[Any], old: list[Any]) -> str:
        used = len(value) if self._verbose else max(used_items(value), used_items(old))
        shown = used if self._verbose else min(used, _ITEMS)
        items = [
            self._assigned(type_name, spell, new, before)
            for new, before in zip(value[:shown], old, strict=False)
        ]
        items = list(map(_unnamed, items))
        if shown < len(value):
            items.append(f"...{len(value) - shown} {'more' if shown < used else 'zero'}")
        return f"[{', '.join(items)}]"

    def _struct(self, type_name: str, value: dict[str, Any], before: dict[str, Any]) -> str:
        layout = self._table.struct(type_name)
        owner, items = layout.name if layout else "", []
        for name, new in value.items():
            old, identity = before.get(name), symbols.is_identity(owner, name)
            if not (self._verbose or identity or not layout) and _blank(new) and _blank(old):
                continue
            if (owner, name) not in self._fields:
                field = layout and layout.field(name)
                inner = field.type if field else ""
                self._fields[owner, name] = inner, symbols.speller(self._table, owner, name, inner)
            item = self._assigned(*self._fields[owner, name], new, old)
            items.append(self._paint(_BOLD, name + item) if identity else name + item)
        undecided = layout and layout.union and len(value) > 1
        return f"{'union' if undecided else ''}{{{', '.join(items)}}}"
