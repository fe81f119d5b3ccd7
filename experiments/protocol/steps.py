"""What a client was asked to do during `protocol capture`, and the traffic that each step made."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NotRequired, TypedDict

from ckptscope.decoders.exchanges import Exchange, exchanges
from ckptscope.errors import Error
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Kind

META_KEY = "protocol"
VERSION = 1
ACTIONS = ("lock", "checkpoint", "restore", "unlock")


class Probe(TypedDict):
    verb: str  # state, toggle, or one of ACTIONS
    timeout_ms: int
    pairs: list[list[str]]  # old and new UUID, in hex
    state: str  # that the process must be in afterwards
    in_wrong_state: bool
    start_ns: int
    end_ns: int


class Session(TypedDict):
    """The part of the capture's description that `protocol capture` adds."""

    version: int
    client: str
    build_id: str | None
    tid: int
    thread_name: str
    named_pipes: list[str]  # what the descriptors in the thread's name lead to
    steps: list[Probe]
    probed_toggle: NotRequired[int | None]


@dataclass
class Heard:
    step: Probe
    exchanges: list[Exchange]

    @property
    def command(self) -> Exchange:
        return self.exchanges[-1]


def session_of(capture: CaptureFile) -> Session:
    meta: Mapping[str, Any] = capture.meta
    found = meta.get(META_KEY)
    if not isinstance(found, dict) or found.get("version") != VERSION:
        raise Error(f"{capture.path} was not made by this version of `ckptscope protocol`.")
    session: Session = meta[META_KEY]
    return session


def _connections(found: list[Exchange]) -> list[list[Exchange]]:
    """Each begins with a message on the well-known pipe."""
    starts = [at for at, exchange in enumerate(found) if exchange.pipe == found[0].pipe]
    return [found[start:end] for start, end in pairwise([*starts, len(found)])]


def heard(capture: CaptureFile, session: Session) -> list[Heard]:
    """The steps that reached the pipe: a client may turn bad arguments down by itself."""
    piped = [
        record
        for record in capture.records()
        if record.kind in (Kind.READ, Kind.WRITE) and record.tid == session["tid"]
    ]
    found: list[Heard] = []
    query = None
    for step in session["steps"]:
        # The client cannot have sent before a read ended, nor have been answered before a write.
        times = ((r, r.end_ns if r.kind == Kind.READ else r.start_ns) for r in piped)
        inside = [record for record, at in times if step["start_ns"] <= at <= step["end_ns"]]
        connections = _connections(exchanges(inside))
        if inside and inside[-1].kind == Kind.READ and inside[-1].ret > 0:
            # Its reply is not recorded, so the handshake before it would pass for the command.
            del connections[-1:]
        if step["verb"] == "state":
            query = connections[-1][-1].message if connections else None
        else:  # a client may also ask for the state, before or after
            connections = [each for each in connections if each[-1].message != query]
        found += [Heard(step, each) for each in connections[-1:]]
    return found
