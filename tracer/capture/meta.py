"""A capture's description of itself. Every key may be absent: absent means unknown."""

import math
import types
import typing
from typing import Any, TypedDict


class Module(TypedDict):
    path: str
    base: int  # what was added to the file's addresses
    start: int
    end: int
    build_id: str


class TracedProcess(TypedDict):
    pid: int
    command: list[str]
    modules: list[Module]


class Ceilings(TypedDict):
    """Bytes a second. Out is from the GPU to the host."""

    pinned_out: float
    pinned_in: float
    pageable_out: float
    pageable_in: float


class Conditions(TypedDict, total=False):
    """What the processes of a cycle could use of the machine."""

    cores: int
    huge_pages: bool


class _Optional(Conditions, total=False):
    mode: str  # that was asked for
    direct: dict[str, dict[str, int | str | None]]  # by phase, as `DirectOutcome` has it


class CycleNote(_Optional):
    """What `cycle` knows about a cycle that the calls do not show."""

    start_ns: int
    end_ns: int
    verified: bool | None  # None: the program is not ours, so its data was not checked
    background_ns: int  # unmapping or clearing the buffer after the restore had been answered
    fallback: str  # why the accelerator stood aside, if it did


class Meta(TypedDict, total=False):
    tool: str
    created: str
    about: str
    driver: str  # the kernel's half
    libcuda: str  # the half in the process, which may be newer
    gpu: str
    link: str
    cpu: str
    cores: int
    kernel: str
    huge_pages: str
    command: list[str]
    processes: list[TracedProcess]
    sizes_from: str  # the ABI table that gave the recorder its assumed lengths
    dropped: int
    clean: bool
    ended: str
    ceilings: Ceilings
    cycles: list[CycleNote]


def _fits(value: object, hint: Any) -> bool:
    if typing.is_typeddict(hint):
        return isinstance(value, dict) and all(
            _fits(value[key], inner) if key in value else key in hint.__optional_keys__
            for key, inner in hint.__annotations__.items()
        )
    if typing.get_origin(hint) is list:
        return isinstance(value, list) and all(_fits(v, hint.__args__[0]) for v in value)
    if typing.get_origin(hint) is dict:
        return isinstance(value, dict) and all(_fits(v, hint.__args__[1]) for v in value.values())
    if isinstance(hint, types.UnionType):
        return any(_fits(value, option) for option in hint.__args__)
    if hint in (int, float):
        return isinstance(value, int | hint) and 0 <= value < 1 << 64 and math.isfinite(value)
    return isinstance(value, hint)


def checked_meta(raw: dict[str, Any]) -> Meta:
    """`raw` without the known keys whose values have the wrong shape. Unknown keys stay."""
    hints = Meta.__annotations__
    kept = {
        key: value for key, value in raw.items() if key not in hints or _fits(value, hints[key])
    }
    return typing.cast(Meta, kept)
