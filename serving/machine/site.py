"""What all the servers of one machine share."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ckptscope.checkpoint.host import nvml
from ckptscope.checkpoint.host.killing import Processes
from ckptscope.serving.config import Config
from ckptscope.serving.machine.logs import Logs
from ckptscope.serving.machine.records import Records

if TYPE_CHECKING:
    from ckptscope.serving.machine.server import Server


@dataclass
class Site:
    """It is used from every thread. `notice` tells the operator something."""

    config: Config
    records: Records
    logs: Logs
    gpus: list[nvml.Gpu]  # in the scheduler's order
    notice: Callable[[str], None]
    suspends_before_ending: bool = False
    servers: dict["Server", None] = field(default_factory=dict)  # that have a process
    undying: Processes = field(default_factory=dict)  # processes that outlived SIGKILL
    # Whether a model can be swapped, by its fingerprint and its GPUs.
    rehearsed: dict[tuple[str, tuple[str, ...]], bool] = field(default_factory=dict)
    is_paused: bool = False  # for a hand-over
    closing: threading.Event = field(default_factory=threading.Event)
    hurrying: threading.Event = field(default_factory=threading.Event)

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self.gpus]
