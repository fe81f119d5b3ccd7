"""What the driver's results mean when they answer a checkpoint command."""

from __future__ import annotations

from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.errors import (
    AlreadyRuined,
    DriverError,
    DriverNoRoom,
    DriverTimedOut,
    DriverWrongState,
    Refused,
    Ruined,
    WrongState,
)
from ckptscope.checkpoint.host.cheap_typing import NamedTuple

OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
OPERATING_SYSTEM = 304
WRONG_STATE = 401
NOT_READY = 600


class Meaning(NamedTuple):
    name: str  # after CUDA_ERROR_
    text: str  # cuGetErrorString's, which NVIDIA's utility prints
    cause: str
    remedy: str


_DOCTOR = "Have the doctor examine it"
_SHARED = "managed memory, or GPU memory shared with another process"
MEANINGS = {
    1: Meaning(
        "INVALID_VALUE",
        "invalid argument",
        "the driver rejects an argument, most likely the device map",
        "A map must name every GPU that the process can see, each onto one of the same kind",
    ),
    OUT_OF_MEMORY: Meaning(
        "OUT_OF_MEMORY",
        "out of memory",
        "the driver needs some free GPU memory to work in, and host memory for the image",
        "Free a little of the GPU's memory, or more of the host's",
    ),
    NOT_INITIALIZED: Meaning(
        "NOT_INITIALIZED",
        "initialization error",
        "CUDA is not initialised in it, or cannot start on this machine",
        _DOCTOR,
    ),
    46: Meaning(
        "DEVICE_UNAVAILABLE",
        "CUDA-capable device(s) is/are busy or unavailable",
        "the GPU is in exclusive mode and another process has it",
        "Stop that process",
    ),
    100: Meaning(
        "NO_DEVICE",
        "no CUDA-capable device is detected",
        "it can see no GPU",
        "Give its container the GPU's devices",
    ),
    101: Meaning(
        "INVALID_DEVICE",
        "invalid device ordinal",
        "a GPU that it needs is not here",
        "Name another in a device map",
    ),
    OPERATING_SYSTEM: Meaning(
        "OPERATING_SYSTEM",
        "OS call failed or operation not supported on this OS",
        f"a system call failed in the driver; it may lack a permission, or hold {_SHARED}",
        _DOCTOR,
    ),
    WRONG_STATE: Meaning(
        "ILLEGAL_STATE",
        "the operation cannot be performed in the present state",
        "it must be {needed}",
        "Nothing was changed",
    ),
    NOT_READY: Meaning(
        "NOT_READY",
        "device not ready",
        "its kernels did not finish in time",
        "Wait longer, and suspend together any processes that wait for each other",
    ),
    800: Meaning(
        "NOT_PERMITTED",
        "operation not permitted",
        "the driver does not allow it",
        "Run as the process's user, or as root",
    ),
    801: Meaning(
        "NOT_SUPPORTED",
        "operation not supported",
        "a profiler, such as torch.profiler, has run in it, or it uses something that this driver "
        f"cannot save, such as {_SHARED}",
        _DOCTOR,
    ),
    803: Meaning(
        "SYSTEM_DRIVER_MISMATCH",
        "system has unsupported display driver / cuda driver combination",
        "its libcuda does not match the kernel module",
        "Use the driver version that it started with",
    ),
    999: Meaning(
        "UNKNOWN", "unknown error", "the driver gives no reason", "Look for Xid lines in `dmesg`"
    ),
}
_IN_A_RESTORE = {
    OUT_OF_MEMORY: (
        "the GPU ran out of memory",
        "The driver will not try again, so restart the program",
    ),
    OPERATING_SYSTEM: (
        "an earlier restore failed, which is final, or it cannot open the GPU's devices",
        f"{_DOCTOR}; if that finds nothing, restart the program",
    ),
}
_NEEDED = ("running", "locked", "checkpointed", "locked")  # by action
_OPTIONS = {101: ("device_map",), NOT_READY: ("timeout",)}
_KINDS: dict[int, type[DriverError]] = {
    WRONG_STATE: DriverWrongState,
    NOT_READY: DriverTimedOut,
    OUT_OF_MEMORY: DriverNoRoom,
}
_NEXT = {  # by state: the remedy, and the command for it
    "running": ("a toggle would lock and checkpoint it", "toggle"),
    "locked": ("unlock it to let it run", "unlock"),
    "parked": ("resume it to let it run", "resume"),
    "checkpointed": ("resume it to let it run", "resume"),
    "failed": ("the driver has given up on it, so restart the program", None),
    **dict.fromkeys(
        ("locking", "checkpointing", "restoring", "busy"), ("wait for that to end", None)
    ),
}


def _wrong_state(pid: int, state: str, problem: str, remedy: str, command: str | None) -> Refused:
    message = f"{problem}. Nothing was changed; {remedy}."
    if state != "failed":
        return WrongState(message, command=command, pids=[pid])
    error = AlreadyRuined(message, OPERATING_SYSTEM, state)
    error.pids = (pid,)
    return error


def not_running(pid: int, doing: str, state: str) -> Refused:
    """`doing` is what needs a running process, such as "replay on"."""
    problem = f"Cannot {doing} {pid}: it is {state}, and must be running"
    return _wrong_state(pid, state, problem, *_NEXT.get(state, ("try again once it is", None)))


def not_locked(pid: int, state: str) -> Refused:
    return _wrong_state(pid, state, f"Cannot unlock {pid}: it is {state}", *_NEXT[state])


def no_image(pid: int, state: str) -> Refused:
    remedy = _NEXT.get(state, ("try again once it is checkpointed", None))
    if step := {"running": "toggle", "locked": "checkpoint", "parked": "checkpoint"}.get(state):
        remedy = "checkpoint it first", step
    return _wrong_state(pid, state, f"Process {pid} is {state}, so it has no image", *remedy)


def ruined(pid: int) -> Ruined:
    return Ruined(
        f"Process {pid} is failed: the driver has given up on it, as it does after a restore that "
        "ran out of memory. Restart the program.",
        OPERATING_SYSTEM,
        "failed",
    )


def explain(pid: int, action: Action | None, result: int, state: str) -> DriverError:
    """Return the error for a result of the driver's. `action` is None for a state query."""
    if meaning := MEANINGS.get(result):
        label, cause, remedy = f"CUDA_ERROR_{meaning.name}, {result}", meaning.cause, meaning.remedy
    else:
        label, cause, remedy = f"result {result}", "the driver failed in a way new to us", _DOCTOR
    if action is Action.RESTORE:
        cause, remedy = _IN_A_RESTORE.get(result, (cause, remedy))
    command = "doctor" if remedy.startswith(_DOCTOR) and state != "failed" else None
    if result == WRONG_STATE and state in _NEXT:
        step, command = _NEXT[state]
        remedy += f"; {step}"
    elif state == "failed":
        remedy = "The driver will not try again, so restart the program"
    verb = "query" if action is None else action.name.lower()
    message = f"Cannot {verb} {pid}: {cause} ({label}). It is {state}. {remedy}."
    kind: type[DriverError] = Ruined if state == "failed" else _KINDS.get(result, DriverError)
    error = kind(message.format(needed=_NEEDED[action or 0]), result, state)
    error.options, error.command, error.pids = _OPTIONS.get(result, ()), command, (pid,)
    return error
