"""A decoded call, and its JSON form."""

from dataclasses import dataclass, field
from typing import Any

from ckptscope.decoders.values import changes
from ckptscope.tracer.capture.jsonl_records import call_name
from ckptscope.tracer.capture.records import Flag, Kind, Record

_MARKS = [(flag.value, name.lower()) for name, flag in Flag.__members__.items()]


@dataclass(slots=True)
class Payload:
    """Data as it stood after a call (or before, if the call never returned), and before it."""

    type: str | None  # of the value, or of its elements. None: it is bytes, not decoded
    value: Any
    before: Any = None  # None: no different, or not recorded

    def plain(self, value: Any) -> dict[str, Any]:
        if isinstance(value, bytes):
            return {"raw": value.hex()}
        return value if isinstance(value, dict) else {"value": value}


@dataclass(slots=True)
class DecodedCall:
    record: Record
    phase: str
    name: str  # the control, the class, or else the escape; for other calls, `mmap` and so on
    escape: str | None = None
    status: str | None = None  # None: the argument has none, or the driver never wrote it
    args: Payload | None = None
    params: Payload | None = None
    pointed: dict[str, Payload] = field(default_factory=dict)  # by the pointer's field
    undecoded: list[str] = field(default_factory=list)  # why anything stayed unnamed or raw

    @property
    def failed(self) -> bool:
        if self.record.kind == Kind.PHASE:
            return self.record.ret != 0
        if self.record.kind in (Kind.READ, Kind.WRITE) and self.args and self.args.type is not None:
            return bool(self.args.value.get("result"))
        return self.record.ret < 0 or self.status not in (None, "NV_OK")

    @property
    def marks(self) -> list[str]:
        return [name for bit, name in _MARKS if self.record.flags & bit]

    def changed(self) -> dict[str, Any]:
        """The earlier value of each field that the call changed, by its path."""
        pointed = {f"pointed.{name}": payload for name, payload in self.pointed.items()}
        found: dict[str, Any] = {}
        for path, data in {"args": self.args, "params": self.params, **pointed}.items():
            if data and data.before is not None:
                found.update(changes(data.plain(data.before), data.plain(data.value), path))
        return found

    def as_json(self) -> dict[str, Any]:
        record = self.record
        line = {
            "call": call_name(record.kind),
            "phase": self.phase,
            "name": self.name,
            "start_ns": record.start_ns,
            "duration_ns": record.end_ns - record.start_ns,
            "pid": record.pid,
            "tid": record.tid,
            "fd": record.fd,
            "path": record.path,
            "ret": record.ret,
            "errno": record.errno,
            "marks": self.marks,
            "undecoded": self.undecoded,
            "args": self.args and self.args.plain(self.args.value),
        }
        if record.kind == Kind.IOCTL:
            line["escape"], line["status"] = self.escape, self.status
            line["params"] = self.params and self.params.plain(self.params.value)
            line["pointed"] = {name: p.plain(p.value) for name, p in self.pointed.items()}
            line["changed"] = self.changed()
        return line
