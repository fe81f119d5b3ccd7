"""Choose how to reach a process: by its service pipe, or through `cuCheckpointProcess*`."""

import os

from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.host.folders import state_folder
from ckptscope.errors import UsageError

NAMES = ("pipe", "api")
KNOWN_BRANCHES = ("580", "590")
_LIBCUDA = "/libcuda.so"


def requested(name: str | None) -> str | None:
    name = name or os.environ.get("CKPTSCOPE_BACKEND") or None
    if name not in (None, *NAMES):
        raise UsageError(f"{name!r} is not a backend. Use pipe or api, or unset CKPTSCOPE_BACKEND.")
    return name and NAMES[NAMES.index(name)]  # not a caller's enum: a guardian reads only literals


def _is_version(word: str) -> bool:
    branch, dot, rest = word.partition(".")
    return len(branch) >= 3 and bool(dot) and (branch + rest).replace(".", "").isdecimal()


def module_version() -> str | None:
    return next(filter(_is_version, procfs.read("/proc/driver/nvidia/version").split()), None)


def libcuda_version(pid: int) -> str | None:
    """From the file's name; empty if that has none. None: we see no libcuda in the process."""
    if (path := procfs.mapped_file(pid, _LIBCUDA)) is None:
        return None
    suffix = path.partition(_LIBCUDA)[2].removesuffix(" (deleted)")[1:]
    return suffix if _is_version(suffix) else ""


def verdict(pid: int) -> bool | None:
    """Most machines have no verdicts, and are spared importing what reads them."""
    if not os.path.isdir(state_folder("verdicts")):
        return None
    from ckptscope.checkpoint.driver import verdicts

    return verdicts.speaks_protocol(pid)


def is_known(version: str | None) -> bool:
    return (version or "").partition(".")[0] in KNOWN_BRANCHES


def choose(pid: int) -> str:
    """The handshake carries no version, so the pipe is used only where it is known to work."""
    version = libcuda_version(pid)
    if version is None:
        from ckptscope.checkpoint.driver import liveness

        liveness.check_permission(pid, service.service_thread(pid))
    speaks = verdict(pid)
    if speaks is None:
        speaks = is_known(version or module_version())
    return "pipe" if speaks else "api"
