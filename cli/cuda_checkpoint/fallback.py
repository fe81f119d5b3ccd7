"""Pass what our stand-in utility cannot do to NVIDIA's."""

import os
import signal
from contextlib import suppress

from ckptscope.checkpoint.admission import gpuroom, imports, needs
from ckptscope.checkpoint.coordination.hold import holding
from ckptscope.checkpoint.driver import devicemap
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.errors import NoApi
from ckptscope.checkpoint.host import nvml
from ckptscope.checkpoint.host.child import PYTHON_IGNORES
from ckptscope.errors import Error

_OUR_MARKS = (b"ckptscope.cli.cuda_checkpoint.main", b"ckptscope-cuda-checkpoint")


def _find_nvidias() -> str | None:
    """Not us under that name, be it a link, a copy or a wrapper script."""
    for folder in os.get_exec_path():
        path = os.path.join(folder, "cuda-checkpoint")
        with suppress(OSError), open(path, "rb") as file:
            start = file.read(4096)
            if os.access(path, os.X_OK) and not any(mark in start for mark in _OUR_MARKS):
                return path
    return None


def _check_room(pid: int, device_map: str | None) -> None:
    client = Client(pid)
    try:
        state: str = client.state()
    except NoApi:  # a driver this old has no other way to tell
        state = "running" if needs.held(client.pid, nvml.gpus()) else "checkpointed"
    if state == "checkpointed":
        with gpuroom.admitted([client], devicemap.parse(device_map)):
            return


def hand_over(
    argv: list[str],
    lack: str,
    pid: int | None,
    may_checkpoint: bool,
    must_fit: bool,
    device_map: str | None,
) -> int:
    """Become NVIDIA's utility, which then has the hold of the process `pid` that it changes.

    With `must_fit`, a process that it could restore is checked for room first.
    """
    if not (path := _find_nvidias()):
        raise Error(f"{lack} NVIDIA's utility was not found on PATH; put it there, behind ours.")
    with holding([pid] if pid else []) as holds:
        if pid and may_checkpoint:
            imports.check({pid: None})
        if pid and must_fit:
            _check_room(pid, device_map)
        for hold in holds.values():
            os.set_inheritable(hold.fd, True)
        for number in PYTHON_IGNORES:
            signal.signal(number, signal.SIG_DFL)
        os.execve(path, [path, *argv], os.environ | (holds.environment() if holds else {}))
