"""All the findings for a machine, and for a process on it."""

import os

from ckptscope.checkpoint.doctor import machine, target
from ckptscope.checkpoint.doctor.finding import Finding
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import nvml


def examine(pid: int | None = None, backend: str | None = None) -> list[Finding]:
    client = Client(pid, backend) if pid else None
    with nvml.kept_open():
        gpus, setups = nvml.gpus(), nvml.setups()
        found = [*machine.examine(client.pid if client else os.getpid(), gpus, setups)]
    return [*found, *target.examine(client, gpus, setups)] if client else found
