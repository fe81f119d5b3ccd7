"""Find the phases in the traffic of the service pipe."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ckptscope.checkpoint.driver.protocol import COMMAND_SIZE, REPLY, STATES, Action, Op
from ckptscope.tracer.capture.records import Kind, Record, Rows

RUNNING = "running"  # the name for calls outside any phase
# The direct path does these in answer to a message for the shim, and the driver sees no command.
PARK, PREPARE = "park", "prepare"
_QUERIES = (Op.GET_STATE, Op.HANDSHAKE)


@dataclass(frozen=True)
class Phase:
    """From the moment the target had read a command until it began to write the reply."""

    name: str
    pid: int
    tid: int
    start_ns: int
    end_ns: int
    result: int | None  # None: the recording ended before the reply
    state: int | None

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns


def _name(op: int, action: int, result: int | None, state: int | None) -> str:
    if op == Op.ACTION:
        return Action(action).name.lower() if action < len(Action) else f"action-{action}"
    if op == Op.GET_STATE:
        return PARK if state == STATES.index("locked") else PREPARE
    if op != Op.TOGGLE:
        return f"command-{op}"
    if result != 0:
        return "toggle"
    return "checkpoint" if state == STATES.index("checkpointed") else "restore"


class LivePhases:
    """Names each call's phase from what came before it. So a toggle stays `toggle`."""

    def __init__(self) -> None:
        self._inside: dict[int, tuple[int, str]] = {}  # by process: the serving thread, the name

    def of(self, record: Record) -> str:
        thread, name = self._inside.get(record.pid, (None, RUNNING))
        if record.kind == Kind.READ and record.ret == COMMAND_SIZE:
            op, action, *_ = record.head()
            if op not in _QUERIES:
                self._inside[record.pid] = record.tid, _name(op, action, None, None)
        elif (record.kind, record.ret, record.tid) == (Kind.WRITE, REPLY.size, thread):
            del self._inside[record.pid]
        return name


def phase_rows(rows: Rows) -> Rows:
    """The few rows that `find_phases` needs, so that a caller can gather them block by block."""
    kind, ret = rows["kind"], rows["ret"]
    wanted = (kind == Kind.READ) & (ret == COMMAND_SIZE)
    wanted |= ((kind == Kind.WRITE) & (ret == REPLY.size)) | np.isin(kind, (Kind.PHASE, Kind.STEP))
    if len(rows):  # the last call of each process ends a phase that got no reply
        _, from_end = np.unique(rows["pid"][::-1], return_index=True)
        wanted[len(rows) - 1 - from_end] = True
    picked: Rows = rows[wanted]
    return picked


def find_phases(rows: Rows, paths: Sequence[str]) -> list[Phase]:
    """Phases in order. A client's own timings are used only where the pipe was not recorded."""
    phases, timed_by_client = [], []
    asked: dict[tuple[int, int], tuple[int, int, int]] = {}
    queried: dict[tuple[int, int], tuple[int, int, int]] = {}  # phases only if steps follow
    last_ns: dict[int, int] = {}
    states: dict[int, int] = {}  # as each process's last phase left it
    fields = ["kind", "pid", "tid", "start_ns", "end_ns", "ret", "path", "request", "head"]
    for kind, pid, tid, start, end, ret, path, request, head in phase_rows(rows)[fields].tolist():
        first, second = int(head[0]), int(head[1])
        last_ns[pid] = max(end, last_ns.get(pid, 0))
        if kind == Kind.PHASE:
            timed_by_client.append(Phase(paths[path], pid, tid, start, end, ret, request))
        elif kind == Kind.READ and ret == COMMAND_SIZE:
            queried.pop((pid, tid), None)
            (queried if first in _QUERIES else asked)[pid, tid] = first, second, end
        elif kind == Kind.STEP and (pid, tid) in queried:
            asked[pid, tid] = queried.pop((pid, tid))
        elif kind == Kind.WRITE and ret == REPLY.size and (pid, tid) in asked:
            op, action, began = asked.pop((pid, tid))
            name = _name(op, action, first, second)
            phases.append(Phase(name, pid, tid, began, max(began, start), first, second))
            states[pid] = second
    for (pid, tid), (op, action, began) in asked.items():
        name = _name(op, action, None, states.get(pid))
        phases.append(Phase(name, pid, tid, began, last_ns[pid], None, None))
    return sorted(phases or timed_by_client, key=lambda phase: phase.start_ns)


def phase_indices(rows: Rows, phases: Sequence[Phase]) -> npt.NDArray[np.int32]:
    """For each row, the index of the phase of its process in which it began, or -1."""
    found = np.full(len(rows), -1, np.int32)
    by_pid: dict[int, list[tuple[int, int, int]]] = {}
    for index, phase in enumerate(phases):
        by_pid.setdefault(phase.pid, []).append((phase.start_ns, phase.end_ns, index))
    for pid in by_pid.keys() & set(np.unique(rows["pid"]).tolist()):
        starts, ends, indices = np.array(by_pid[pid], np.int64).T
        mine = np.flatnonzero(rows["pid"] == pid)
        began = rows["start_ns"][mine].astype(np.int64)
        latest = np.searchsorted(starts, began, side="right") - 1
        inside = (latest >= 0) & (began <= ends[latest])
        found[mine[inside]] = indices[latest[inside]]
    return found
