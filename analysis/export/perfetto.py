"""A capture as events of the Trace Event Format, which ui.perfetto.dev opens."""

from collections.abc import Iterator
from typing import Any

from ckptscope.analysis import call_table
from ckptscope.analysis.calls import first_start_ns
from ckptscope.analysis.secrets import program_name
from ckptscope.analysis.selection import Chosen
from ckptscope.tracer.capture.reader import CaptureFile

_PHASE_TRACK = 1 << 30  # above any thread id
_DETAILS = ("phase", "escape", "status", "bytes", "path", "marks", "undecoded", "args", "params")
Event = dict[str, Any]


def _label(what: str, pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def trace_events(capture: CaptureFile, chosen: Chosen) -> Iterator[Event]:
    """A track for each thread, and one for each process's phases. Times start at the first call."""
    origin_ns, phases = first_start_ns(capture), [chosen.outline.phases[i] for i in chosen.indices]

    def span(kind: str, name: str, pid: int, tid: int, start_ns: int, end_ns: int) -> Event:
        times = {"ts": (start_ns - origin_ns) / 1000, "dur": (end_ns - start_ns) / 1000}
        # An imported capture may lack pids, and Perfetto keeps 0 for the idle task.
        return {"ph": "X", "cat": kind, "name": name, "pid": pid or 1, "tid": tid or 1, **times}

    for process in capture.meta.get("processes", []):
        if process["command"]:
            yield _label(
                "process", process["pid"], process["pid"], program_name(process["command"])
            )
    for pid in sorted({phase.pid or 1 for phase in phases}):
        yield _label("thread", pid, _PHASE_TRACK + pid, "phases")
    for p, place in zip(phases, (chosen.outline.places[i] for i in chosen.indices), strict=True):
        event = span("phase", p.name, p.pid, _PHASE_TRACK + (p.pid or 1), p.start_ns, p.end_ns)
        yield event | {"args": {"result": p.result, "cycle": place.cycle, "mode": place.mode}}
    for values in call_table.rows(capture, chosen):
        row = dict(zip(call_table.COLUMNS, values, strict=True))
        if row["call"] != "phase":
            times = row["start_ns"], row["start_ns"] + row["duration_ns"]
            event = span(row["call"], row["name"], row["pid"], row["tid"], *times)
            yield event | {"args": {key: row[key] for key in _DETAILS if row[key]}}
