"""One thing that the doctor has to say."""

from enum import StrEnum
from typing import NamedTuple

from ckptscope.errors import Error


class Level(StrEnum):
    """How much a finding matters. Each is equal to its name in lower case, such as `"ok"`."""

    OK = "ok"
    UNKNOWN = "unknown"  # the check could not be made
    WARNING = "warning"  # a cycle is slower or riskier than it could be, or CRIU would stop
    BLOCKER = "blocker"  # a checkpoint or a restore would fail

    __repr__ = str.__repr__


class Finding(NamedTuple):
    """The outcome of one check. `detail` and `remedy` are sentences for people to read."""

    check: str  # such as "driver", "gpu-memory" or "criu"; one check may have several findings
    level: Level
    detail: str
    remedy: str | None = None  # every level but OK has one
    pid: int | None = None  # None if it is about the machine, or about several processes
    criu_flags: tuple[str, ...] = ()  # the arguments with which `criu dump` gets past it, if any


def ok(check: str, detail: str) -> Finding:
    return Finding(check, Level.OK, detail)


def unknown(check: str, detail: str, remedy: str) -> Finding:
    return Finding(check, Level.UNKNOWN, detail, remedy)


def warning(check: str, detail: str, remedy: str) -> Finding:
    return Finding(check, Level.WARNING, detail, remedy)


def blocker(check: str, detail: str, remedy: str) -> Finding:
    return Finding(check, Level.BLOCKER, detail, remedy)


def blocked_by(check: str, error: Error) -> Finding:
    """Turn one of our errors, which give the cause first and then the remedy, into a blocker."""
    cause, _, remedy = str(error).replace(" Nothing was changed.", "").partition(". ")
    return blocker(check, cause.rstrip(".") + ".", remedy or "Put that right, and ask again.")
