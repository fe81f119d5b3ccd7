"""What the driver requires of a restore, besides room."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ckptscope.checkpoint.driver import backends
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.host import nvml
from ckptscope.checkpoint.host.log import WARNING, log

_FIRST_WITH_MAPS = 580
_INITIALISE = """
import ctypes, sys
print(ctypes.CDLL("libcuda.so.1").cuInit(0), flush=True)
sys.stdin.readline()
"""


def check_map_is_supported(clients: Sequence[Client]) -> None:
    """Refuse a device map on a driver in which its place in the command must be zero."""
    for client in clients:
        versions = [backends.libcuda_version(client.pid) or nvml.driver_version()]
        if client.backend == "api":
            versions.append(backends.libcuda_version(os.getpid()))
        for version in filter(None, versions):
            if (branch := version.partition(".")[0]).isdecimal() and int(branch) < _FIRST_WITH_MAPS:
                raise Refused(
                    f"Cannot restore {client.pid} with a device map: that needs driver "
                    f"{_FIRST_WITH_MAPS} or later, and this libcuda is {version}. Nothing was "
                    "changed. Restore it onto the GPUs that it had.",
                    pids=[client.pid],
                )


@contextmanager
def driver_initialised(clients: Sequence[Client]) -> Iterator[None]:
    """Meet the rule of `cuda.h` that a restore needs persistence mode, or a caller of `cuInit`.

    A child process makes that call, which would otherwise turn us into a CUDA process.
    """
    if not clients or not nvml.lacks_persistence():
        yield
        return
    import subprocess

    pipe, child = subprocess.PIPE, None
    with suppress(OSError):
        command = [sys.executable, "-I", "-c", _INITIALISE]
        environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        child = subprocess.Popen(
            command,
            env=environment,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    try:
        if not child or not child.stdout or child.stdout.readline() != b"0\n":
            log(WARNING, "Persistence mode is off and cuInit failed, so the restore may fail")
        yield
    finally:
        if child:
            child.communicate(b"\n")  # not just the end of the pipe, which a fork may keep open
