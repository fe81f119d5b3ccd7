"""One reason for CRIU to stop, and the process in which it was seen."""

import os
from typing import NamedTuple

from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.host import procfs


class Rule(NamedTuple):
    """A kind of obstacle. `problem` follows "Process N", and has {} where the things go."""

    problem: str
    remedy: str
    flags: tuple[str, ...] = ()
    check: str = "criu"


class Obstacle(NamedTuple):
    rule: Rule
    thing: str = ""
    flags: tuple[str, ...] = ()  # for this one thing, beside the rule's


class Descriptor(NamedTuple):
    number: int
    link: str
    status: os.stat_result
    info: str  # its fdinfo

    def __str__(self) -> str:
        return f"{self.number} ({self.link})"

    def field(self, name: str) -> str:
        """Return the value on the first line of its fdinfo that has this name, or nothing."""
        return f"\n{self.info}".partition(f"\n{name}:")[2].partition("\n")[0].strip()

    @property
    def flags(self) -> int:
        return int(self.field("flags") or "0", 8)


class Task(NamedTuple):
    """One process of the tree, as it was when we looked."""

    pid: int
    uses_cuda: bool
    descriptors: list[Descriptor]
    mappings: list[procfs.Mapping]


def read_task(pid: int) -> Task:
    descriptors = []
    for number, link in procfs.descriptors(pid).items():
        try:
            status = os.stat(f"/proc/{pid}/fd/{number}")
        except OSError:  # closed meanwhile
            continue
        info = procfs.read(f"/proc/{pid}/fdinfo/{number}")
        descriptors.append(Descriptor(number, link, status, info))
    return Task(pid, bool(service.find_service_thread(pid)), descriptors, procfs.mappings(pid))
