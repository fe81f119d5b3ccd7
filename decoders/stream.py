"""Decode the records of one recording, in order."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ckptscope.checkpoint.driver.protocol import state_name
from ckptscope.decoders.call import DecodedCall, Payload
from ckptscope.decoders.ioctls import IoctlDecoder, inner_fields
from ckptscope.decoders.names import Space, device_space
from ckptscope.decoders.payloads import Bytes, raw
from ckptscope.decoders.phases import RUNNING
from ckptscope.decoders.pipe import PipeDecoder
from ckptscope.nvheaders.table import Table
from ckptscope.tracer.capture.jsonl_records import call_name
from ckptscope.tracer.capture.records import Kind, Record, Rows, Step, Tag

_MAPPING_ESCAPES = (0x27, 0x4E)  # NV_ESC_RM_ALLOC_MEMORY and NV_ESC_RM_MAP_MEMORY
FIELDS = ""  # the type of arguments that are no struct of the driver's


def context_rows(rows: Rows) -> npt.NDArray[np.bool_]:
    """The rows that later ones depend on: decode these even if they are not wanted."""
    kind = rows["kind"]
    mapping = (kind == Kind.IOCTL) & np.isin(rows["request"] & 0xFF, _MAPPING_ESCAPES)
    return np.asarray(mapping | np.isin(kind, (Kind.MMAP, Kind.READ, Kind.WRITE)))


class Mappable(NamedTuple):
    """An escape names a descriptor, and the next `mmap` of that one maps this memory."""

    fd: int
    client: int
    handle: int


def expected_mmap(call: DecodedCall) -> Mappable | None:
    if call.record.request & 0xFF not in _MAPPING_ESCAPES or call.status != "NV_OK":
        return None
    get = inner_fields(call.args).get
    memory = get("hClient", get("hRoot", 0)), get("hMemory", get("hObjectNew", 0))
    return Mappable(fd, *memory) if (fd := get("fd", -1)) >= 0 else None


def step_name(number: int) -> str:
    known = next((step for step in Step if step == number), None)
    return f"direct_{known.name.lower()}" if known else f"direct step {number} (unknown)"


def _name(record: Record) -> str:
    if record.kind == Kind.STEP:
        return step_name(record.request)
    return record.path if record.kind == Kind.PHASE else call_name(record.kind)


class Decoder:
    def __init__(self, table: Table) -> None:
        self._ioctls = IoctlDecoder(table)
        self._pipe = PipeDecoder()
        self.expected: dict[tuple[int, int], Mappable] = {}  # by pid and descriptor

    def decode(self, record: Record, phase: str = RUNNING) -> DecodedCall:
        if record.kind == Kind.IOCTL:
            call = self._ioctls.decode(record, phase)
            if memory := expected_mmap(call):
                self.expected[record.pid, memory.fd] = memory
            return call
        call = DecodedCall(record, phase, _name(record))
        if (fields := self._fields(record)) is not None:
            call.args = Payload(FIELDS, fields)
        elif record.kind not in (Kind.READ, Kind.WRITE):
            call.undecoded.append(f"a record of unknown kind {record.kind}")
        elif data := record.parts.get(Tag.DATA):
            call.args = raw(call, Bytes("data", b"", data), "not a known pipe message")
        return call

    def _fields(self, r: Record) -> dict[str, Any] | None:
        span = {"addr": r.addr, "length": r.length}
        if r.kind == Kind.MMAP:
            mapped = {}
            memory = self.expected.pop((r.pid, r.fd), None)
            if memory and device_space(r.path) == Space.ESCAPE:
                mapped = {"hClient": memory.client, "hMemory": memory.handle}
            return {**span, "prot": r.prot, "flags": r.map_flags, "offset": r.offset, **mapped}
        if r.kind == Kind.MUNMAP:
            return span
        if r.kind == Kind.COPY:
            return {**span, "other_addr": r.offset, "threads": r.ret}
        if r.kind == Kind.STEP:
            return {
                "length": r.length,
                "moved": r.offset,
                "zeros": r.addr,
                "threads": max(r.ret, 0),
            }
        if r.kind == Kind.PHASE:
            return {"result": r.ret, "state": state_name(r.request)}
        return self._pipe.decode(r) if r.kind in (Kind.READ, Kind.WRITE) else None
