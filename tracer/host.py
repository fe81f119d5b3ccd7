"""What a capture records about the machine, and about what its processes may use of it."""

import mmap
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version

from ckptscope.checkpoint.driver import backends
from ckptscope.checkpoint.host import nvml, procfs, resources
from ckptscope.tracer.capture.meta import Conditions, Meta, TracedProcess, checked_meta

_VERSION = r"([0-9]{3,4}(?:\.[0-9]{1,4}){1,2})"
# libcuda holds its version in the name of a file that it reads.
_VERSION_INSIDE = re.compile(f"/nvidia-application-profiles-{_VERSION}-rc".encode())


def _find(pattern: str, path: str) -> str | None:
    match = re.search(pattern, procfs.read(path))
    return match[1] if match else None


def _one_each(values: Iterable[str | None]) -> str:
    return ", ".join(dict.fromkeys(filter(None, values)))


def _huge_pages(pid: int) -> str | None:
    """Return the machine's setting, or `never` if the process has opted out of it."""
    return "never" if resources.is_denied_huge_pages(pid) else resources.huge_page_mode()


def describe() -> Meta:
    """Describe this machine, as a program that we start will find it."""
    gpus = nvml.gpus()
    facts = {
        "tool": f"ckptscope {version('ckptscope')}",
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "driver": nvml.driver_version() or backends.module_version(),
        "gpu": _one_each(gpu.name for gpu in gpus),
        "link": _one_each(gpu.link for gpu in gpus),
        "cpu": _find(r"model name\s*: (.*)", "/proc/cpuinfo"),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": _find(r"^([\d.]*\d)", "/proc/sys/kernel/osrelease"),
        "huge_pages": _huge_pages(os.getpid()),
    }
    return checked_meta({key: value for key, value in facts.items() if value})


def conditions(pids: Sequence[int]) -> Conditions:
    """Return the fewest cores that any of the processes may use, and if all get huge pages."""
    found: Conditions = {}
    with suppress(OSError, ValueError):
        found["cores"] = min(map(resources.usable_cores, pids))
    if None not in (settings := [_huge_pages(pid) for pid in pids]):
        found["huge_pages"] = "never" not in settings
    return found


def version_in_name(path: str) -> str | None:
    """Return the version in the name of the libcuda file that `path` leads to."""
    named = re.search(rf"/libcuda\.so\.{_VERSION}$", os.path.realpath(path))
    return named[1] if named else None


def version_inside(path: str) -> str | None:
    """Return the version that a libcuda file holds, whatever it is called."""
    if os.path.isfile(path):
        with (
            suppress(OSError, ValueError),
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
        ):
            found = _VERSION_INSIDE.search(data)
            return found[1].decode() if found else None
    return None


def _libcuda_version(pid: int, path: str) -> str | None:
    root = f"/proc/{pid}/root"
    with suppress(OSError):
        if not os.path.samefile(root, "/"):  # in a container, our file of that name is another
            return backends.libcuda_version(pid) or None
    return version_in_name(path) or version_inside(path)


def libcuda_of(processes: Sequence[TracedProcess]) -> Meta:
    """Name the libcuda that the processes loaded. It may be newer than the kernel's driver."""
    users = {
        (module["path"], module["build_id"]): process["pid"]
        for process in processes
        for module in process["modules"]
        if os.path.basename(module["path"]).startswith("libcuda.so")
    }
    versions = _one_each(_libcuda_version(pid, path) for (path, _), pid in users.items())
    return {"libcuda": versions} if versions else {}


def versions(driver: str | None, libcuda: str | None) -> str:
    """Name the driver in a few words, with both versions if its two halves differ."""
    if libcuda and libcuda != driver:
        return f"libcuda {libcuda} over kernel driver {driver or 'unknown'}"
    return f"driver {driver or 'unknown'}"
