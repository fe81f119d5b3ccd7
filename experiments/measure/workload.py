"""The built-in workload: GPU memory whose every word can be checked."""

import json
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

from ckptscope.checkpoint.host.child import describe_end
from ckptscope.errors import Error
from ckptscope.experiments.measure.cuda import NoGpu
from ckptscope.text import MIB, size
from ckptscope.tracer.capture.meta import Ceilings

CEILING_BYTES = 256 * MIB  # far beyond any cache, and a thousand times a copy's fixed cost


class Data(NamedTuple):
    """What the workload's memory holds: a share of zeros, and a share that no cycle changes."""

    zeros: float = 0.0
    unchanged: float = 0.0

    def describe(self, length: int) -> str:
        """Return a phrase for a capture's description of itself."""
        shares = {"zeros": self.zeros, "the same in every cycle": self.unchanged}
        detail = " and ".join(f"{share:.0%} {what}" for what, share in shares.items() if share)
        return f"the built-in workload with {size(length)} of data{f', {detail}' if detail else ''}"


class Workload:
    """Runs `worker.py` in a session of its own, where Ctrl-C does not get to it."""

    def __init__(self, environment: Mapping[str, str] | None = None, data: Data | None = None):
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "ckptscope.experiments.measure.worker"],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.pid = self._child.pid
        self._seed, self._length = 1, 0
        self._data = data or Data()
        self._filled = Data()
        self._is_direct = (environment or {}).get("CKPTSCOPE_DIRECT") == "1"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()  # it holds nothing of value, and if it is locked it cannot exit
        with suppress(BrokenPipeError), self._child:
            pass

    def ask(self, method: str, *arguments: object) -> Any:
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([method, *arguments]), file=self._child.stdin, flush=True)
        if not (line := self._child.stdout.readline()):
            raise Error(f"The built-in workload {describe_end(self._child.wait())}. See `dmesg`.")
        answer = json.loads(line)
        if "error" in answer:
            raise (NoGpu if answer["no_gpu"] else Error)(answer["error"])
        return answer["value"]

    def resize(self, length: int) -> None:
        """Free its memory, and allocate this much."""
        self.ask("resize", length)
        self._length = length

    def follow_path(self, direct: bool) -> None:
        """Allocate afresh if the path has been switched, since it decides what an allocation is."""
        if direct != self._is_direct:
            self._is_direct = direct
            self.resize(self._length)

    def refill(self, zero_share: float | None = None) -> None:
        """Write data that it has never held, so that a stale image cannot pass."""
        self._seed += 1
        self._filled = self._data if zero_share is None else self._data._replace(zeros=zero_share)
        self.ask("fill", self._seed, *self._filled)

    def wrong_words(self) -> int:
        """Return how many words differ from what `refill` wrote last."""
        return int(self.ask("check", self._seed, *self._filled))


def measure_ceilings(length: int = CEILING_BYTES) -> Ceilings:
    with Workload() as workload:
        ceilings: Ceilings = workload.ask("ceilings", length)
    return ceilings
