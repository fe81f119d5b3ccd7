"""The table of calls that CSV, Parquet and DataFrames share."""

from collections.abc import Iterator
from typing import Any

from ckptscope.analysis.calls import calls
from ckptscope.decoders.call import Call, Payload
from ckptscope.decoders.render import trimmed
from ckptscope.decoders.sizes import memory_bytes
from ckptscope.tracer.capture.jsonl_records import call_name
from ckptscope.tracer.capture.reader import CaptureFile

COLUMNS: dict[str, type] = {
    **dict.fromkeys(("call", "phase", "name", "escape", "status"), str),
    **dict.fromkeys(("start_ns", "duration_ns", "bytes", "pid", "tid", "fd", "ret", "errno"), int),
    **dict.fromkeys(("path", "marks", "undecoded"), str),
    **dict.fromkeys(("args", "params", "pointed"), dict),
}


def _fields(data: Payload | None) -> Any:
    return data and trimmed(data.plain(data.value))


def row(call: Call) -> tuple[Any, ...]:
    """In the order of `COLUMNS`. None is a missing value."""
    r = call.record
    return (
        *(call_name(r.kind), call.phase, call.name, call.escape, call.status),
        *(r.start_ns, r.end_ns - r.start_ns, memory_bytes(call), r.pid, r.tid, r.fd, r.ret),
        *(r.errno, r.path, " ".join(call.marks), "; ".join(call.undecoded)),
        _fields(call.args),
        _fields(call.params),
        {name: _fields(data) for name, data in call.pointed.items()} or None,
    )


def rows(capture: CaptureFile) -> Iterator[tuple[Any, ...]]:
    return map(row, calls(capture))
