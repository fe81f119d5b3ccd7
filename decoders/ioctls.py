"""Decode RM's escapes, controls and allocations, and UVM's commands."""

from typing import Any

from ckptscope.decoders import names
from ckptscope.decoders.call import DecodedCall, Payload
from ckptscope.decoders.names import Space, name_of
from ckptscope.decoders.payloads import Bytes, decoded, decoded_array, raw
from ckptscope.decoders.values import Values
from ckptscope.nvheaders.table import NO_PARAMS, Entry, Table
from ckptscope.tracer.capture.records import HEAD, Flag, Record, Tag

_MAX_POINTERS = 64
_STATUS_FIELDS = ("status", "Status", "rmStatus", "adapterStatus")


def status_name(table: Table, status: int) -> str:
    return table.statuses.get(status) or f"status {status:#x} (unknown)"


def inner_fields(args: Payload | None) -> dict[str, Any]:
    """An argument's fields, seen through the wrapper that adds a descriptor to NVOS02 or NVOS33."""
    if not args or not isinstance(args.value, dict):
        return {}
    inner = args.value.get("params")
    return inner | args.value if isinstance(inner, dict) else args.value


class IoctlDecoder:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.values = Values(table)

    def decode(self, record: Record, phase: str) -> DecodedCall:
        space, number = names.device_space(record.path), record.request
        if space == Space.ESCAPE and number >> 8 & 0xFF != names.RM_MAGIC:
            space = Space.FOREIGN
        name = name_of(self.table, space, number & 0xFF if space == Space.ESCAPE else number)
        call = DecodedCall(record, phase, name, name)
        arg = Bytes.of(record, "argument", Tag.ARG_IN, Flag.ASSUMED_ARG.value)
        params = Bytes.of(record, "parameters", Tag.PARAMS_IN, Flag.ASSUMED_PARAMS.value)
        if space == Space.ESCAPE:
            self._rm(call, number & 0xFF, arg, params)
        elif space == Space.UVM:
            call.args = self._by_entry(call, self.table.uvm.get(number), arg, "UVM command")
        else:
            call.args = raw(call, arg, "not a request to RM or UVM")
        self._pointed(call)
        if record.flags & Flag.UNREADABLE.value:
            call.undecoded.append("a pointer or a length was bad, so some bytes are missing")
        if record.ret >= 0 and Tag.ARG_OUT in record.parts:
            call.status = self._status(call.args)
        return call

    def _rm(self, call: DecodedCall, number: int, arg: Bytes, params: Bytes) -> None:
        if number == names.XFER and len(arg.after) == HEAD.size:
            number = HEAD.unpack(arg.after)[0]
            call.name = call.escape = name_of(self.table, Space.ESCAPE, number)
            arg, params = params._replace(what="wrapped argument"), Bytes("parameters", b"", b"")
        escape = self.table.escapes.get(number)
        if escape is None:
            call.args = raw(call, arg, f"no such escape in {self.table.version}")
        elif not escape.types:
            call.args = raw(call, arg, "argument: the open driver does not define it")
        elif escape.repeated:
            call.args = decoded_array(self.values, call, arg, escape.types[0])
        else:
            call.args = decoded(self.values, call, arg, escape.types)
        if number in (names.CONTROL, names.ALLOC) and len(arg.after) >= HEAD.size:
            self._parameters(call, number == names.CONTROL, HEAD.unpack_from(arg.after), params)
        elif params.after:
            call.params = raw(call, params, "parameters: this escape is not known to take any")

    def _parameters(
        self, call: DecodedCall, control: bool, head: tuple[int, ...], data: Bytes
    ) -> None:
        number = head[names.CONTROL_WORD if control else names.CLASS_WORD]
        call.name = name_of(self.table, Space.CONTROL if control else Space.CLASS, number)
        entry = (self.table.controls if control else self.table.classes).get(number)
        args = inner_fields(call.args)
        passed = (args.get("params") and args["paramsSize"]) if control else args.get("pAllocParms")
        if entry is None and control and names.is_private(number):
            call.params = raw(call, data, "NVIDIA publishes no definition of this control")
        elif entry and not passed and not data.after:
            return
        elif not args:
            call.params = raw(call, data)
        elif entry and args.get("flags", 0) & self._serialized_bit(control):
            call.params = raw(call, data, "parameters: serialized (FINN), not in a struct's layout")
        else:
            call.params = self._by_entry(call, entry, data, "control" if control else "class")

    def _serialized_bit(self, control: bool) -> int:
        fields = self.table.flags.get("NVOS54_FLAGS" if control else "NVOS64_FLAGS", ())
        return sum(1 << field.shift for field in fields if field.name == "FINN_SERIALIZED")

    def _by_entry(
        self, call: DecodedCall, entry: Entry | None, data: Bytes, kind: str
    ) -> Payload | None:
        if entry is None:
            return raw(call, data, f"no such {kind} in {self.table.version}")
        if entry.type is None:
            return raw(call, data, f"{data.what}: the headers give no struct")
        if entry.type != NO_PARAMS:
            return decoded(self.values, call, data, [entry.type])
        if data.after and not data.assumed:
            found = f"{data.what}: {len(data.after)} bytes"
            return raw(call, data, f"{found}, but it takes none in {self.table.version}")
        return None

    def _pointed(self, call: DecodedCall) -> None:
        record = call.record
        tags = (Tag.POINTED_IN, Tag.POINTED_OUT)
        offsets = {tag >> 8 for tag in record.parts if tag & 0xFF in tags}
        if not offsets:
            return
        if len(offsets) > _MAX_POINTERS:
            call.undecoded.append(f"data at more than {_MAX_POINTERS} pointers")
            return
        known = {}
        layout = self.table.struct(call.params.type) if call.params else None
        control = inner_fields(call.args).get("cmd", -1)
        for entry in self.table.embedded.get(control, ()):
            if layout and (field := layout.field(entry.pointer)):
                known[field.offset] = entry
        for offset in sorted(offsets):
            name = known[offset].pointer if offset in known else f"+{offset}"
            data = Bytes.of(record, f"data at {name}", Tag.POINTED_IN | offset << 8)
            if offset in known:
                payload = decoded_array(self.values, call, data, known[offset].element)
            else:
                payload = raw(call, data, f"{data.what}: its type is unknown")
            if payload:
                call.pointed[name] = payload

    def _status(self, args: Payload | None) -> str | None:
        fields = inner_fields(args)
        if not args or "numa" in (args.type or ""):  # there, `status` is the memory's state
            return None
        found = next((fields[name] for name in _STATUS_FIELDS if name in fields), None)
        return None if found is None else status_name(self.table, found)
