"""What a capture records about the machine."""

import os
import re
from datetime import UTC, datetime
from importlib.metadata import version

from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.tracer.capture.meta import Meta, checked_meta


def _find(pattern: str, path: str) -> str | None:
    match = re.search(pattern, procfs.read(path))
    return match[1] if match else None


def _one_each(values: list[str | None]) -> str:
    return ", ".join(dict.fromkeys(filter(None, values)))


def describe() -> Meta:
    gpus = nvml.gpus()
    facts = {
        "tool": f"ckptscope {version('ckptscope')}",
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "driver": nvml.driver_version()
        or _find(r" (\d{3}\.[\d.]+) ", "/proc/driver/nvidia/version"),
        "gpu": _one_each([gpu.name for gpu in gpus]),
        "link": _one_each([gpu.link for gpu in gpus]),
        "cpu": _find(r"model name\s*: (.*)", "/proc/cpuinfo"),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": _find(r"^([\d.]*\d)", "/proc/sys/kernel/osrelease"),
        "huge_pages": _find(r"\[(\w+)\]", "/sys/kernel/mm/transparent_hugepage/enabled"),
    }
    return checked_meta({key: value for key, value in facts.items() if value})
