"""NVIDIA's own client, `cuCheckpointProcess*`, for drivers whose pipe protocol we do not know."""

import ctypes
import struct
import threading
from collections.abc import Mapping
from functools import cache

from ckptscope.checkpoint.driver import liveness, service
from ckptscope.checkpoint.driver.pipe import POLL_S, GiveUp
from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.driver.results import NOT_INITIALIZED
from ckptscope.checkpoint.errors import NoApi, Overdue

_OPTIONS_SIZE = 64  # of each CUcheckpoint*Args; what is reserved must be zero


@cache
def library() -> ctypes.CDLL:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        problem = "libcuda.so.1 cannot be loaded here. Run where the driver's libraries are"
    else:
        if hasattr(cuda, "cuCheckpointProcessGetState"):
            return cuda
        problem = "this libcuda is older than 570. Upgrade the driver"
    raise NoApi(
        f"Cannot use NVIDIA's checkpoint API: {problem}, or use the pipe backend once "
        "`ckptscope protocol check` has passed.",
        options=["backend"],
    )


def _call(pid: int, name: str, argument: object, give_up: GiveUp | None) -> int:
    """In a thread, since the call can be neither interrupted nor given a deadline."""
    cuda = library()
    function = getattr(cuda, f"cuCheckpointProcess{name}")
    if listener := service.find_service_thread(pid):
        liveness.check_permission(pid, listener)
        liveness.check_runs(pid, listener.tid)
    results = []

    def call() -> None:
        result = function(pid, argument)
        if result == NOT_INITIALIZED and listener and cuda.cuInit(0) == 0:  # it meant us
            result = function(pid, argument)
        results.append(result)

    thread = threading.Thread(target=call, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # at the limit of threads, or Python is exiting
        call()
    else:
        thread.join(POLL_S)
    while thread.is_alive():
        liveness.alive(pid, listener.tid if listener else None)
        if give_up and give_up():
            raise Overdue(pid, sent=True)
        thread.join(POLL_S)
    return int(results[0])


def state(pid: int, give_up: GiveUp | None = None) -> tuple[int, int]:
    """The result and the state."""
    found = ctypes.c_int(-1)
    if result := _call(pid, "GetState", ctypes.byref(found), give_up):
        liveness.check_answerable(pid)
    return result, found.value


def restore_thread(pid: int) -> int | None:
    tid = ctypes.c_int()
    return None if _call(pid, "GetRestoreThreadId", ctypes.byref(tid), None) else tid.value


def act(
    pid: int, action: Action, timeout_ms: int, pairs: Mapping[bytes, bytes], give_up: GiveUp | None
) -> tuple[int, int]:
    """The result and, after a failure, the state."""
    listed = ctypes.create_string_buffer(b"".join(old + new for old, new in pairs.items()))
    head = struct.pack("PI", ctypes.addressof(listed), len(pairs)) if pairs else b""
    options = ctypes.create_string_buffer(head or struct.pack("I", timeout_ms), _OPTIONS_SIZE)
    vars(options)["pairs"] = listed  # an abandoned call must keep them alive
    result = _call(pid, action.name.title(), options, give_up)
    return result, state(pid)[1] if result else -1
