"""Decode the records of one recording, in order."""

from typing import Any

import numpy as np
import numpy.typing as npt

from ckptscope.checkpoint.driver.protocol import state_name
from ckptscope.decoders.call import Call, Payload
from ckptscope.decoders.ioctls import IoctlDecoder, inner_fields
from ckptscope.decoders.names import Space, device_space
from ckptscope.decoders.payloads import Bytes, raw
from ckptscope.decoders.phases import RUNNING
from ckptscope.decoders.pipe import PipeDecoder
from ckptscope.nvheaders.table import Table
from ckptscope.tracer.capture.jsonl_records import call_name
from ckptscope.tracer.capture.records import Kind, Record, Rows, Tag

_MAPPING_ESCAPES = (0x27, 0x4E)  # NV_ESC_RM_ALLOC_MEMORY and NV_ESC_RM_MAP_MEMORY
FIELDS = ""  # the type of arguments that are no struct of the driver's


def context_rows(rows: Rows) -> npt.NDArray[np.bool_]:
    """The rows that later ones depend on: decode these even if they are not wanted."""
    kind = rows["kind"]
    mapping = (kind == Kind.IOCTL) & np.isin(rows["request"] & 0xFF, _MAPPING_ESCAPES)
    return np.asarray(mapping | np.isin(kind, (Kind.MMAP, Kind.READ, Kind.WRITE)))


class Decoder:
    def __init__(self, table: Table) -> None:
        self._ioctls = IoctlDecoder(table)
        self._pipe = PipeDecoder()
        self._mappable: dict[tuple[int, int], dict[str, int]] = {}

    def decode(self, record: Record, phase: str = RUNNING) -> Call:
        if record.kind == Kind.IOCTL:
            call = self._ioctls.decode(record, phase)
            if record.request & 0xFF in _MAPPING_ESCAPES and call.status == "NV_OK":
                self._expect_mmap(record.pid, inner_fields(call.args))
            return call
        name = record.path if record.kind == Kind.PHASE else call_name(record.kind)
        call = Call(record, phase, name)
        if (fields := self._fields(record)) is not None:
            call.args = Payload(FIELDS, fields)
        elif record.kind not in (Kind.READ, Kind.WRITE):
            call.undecoded.append(f"a record of unknown kind {record.kind}")
        elif data := record.parts.get(Tag.DATA):
            call.args = raw(call, Bytes("data", b"", data), "not a known pipe message")
        return call

    def _expect_mmap(self, pid: int, args: dict[str, Any]) -> None:
        """The escape names a descriptor, and the next `mmap` of that one maps this memory."""
        if args.get("fd", -1) >= 0:
            self._mappable[pid, args["fd"]] = {
                "hClient": args.get("hClient", args.get("hRoot", 0)),
                "hMemory": args.get("hMemory", args.get("hObjectNew", 0)),
            }

    def _fields(self, r: Record) -> dict[str, Any] | None:
        span = {"addr": r.addr, "length": r.length}
        if r.kind == Kind.MMAP:
            memory = self._mappable.pop((r.pid, r.fd), {})
            mapped = memory if device_space(r.path) == Space.ESCAPE else {}
            return {**span, "prot": r.prot, "flags": r.map_flags, "offset": r.offset, **mapped}
        if r.kind == Kind.MUNMAP:
            return span
        if r.kind == Kind.COPY:
            return {**span, "other_addr": r.offset, "threads": r.ret}
        if r.kind == Kind.PHASE:
            return {"result": r.ret, "state": state_name(r.request)}
        return self._pipe.decode(r) if r.kind in (Kind.READ, Kind.WRITE) else None
